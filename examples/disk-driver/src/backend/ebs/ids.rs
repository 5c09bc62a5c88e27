//! EC2's IDs, bare or in the in-tree form `aws://<zone>/<id>`, where the zone may be empty.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::Deserialize;

use crate::error::{Error, Kind, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct VolumeId(String);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub struct InstanceId(String);

impl InstanceId {
    /// Stands for an AWS service that has a volume attached to a machine of its own.
    pub fn of_a_service() -> Self {
        Self("(an AWS service)".into())
    }
}

impl FromStr for VolumeId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text, "vol-", "an EBS volume").map(Self)
    }
}

impl FromStr for InstanceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text, "i-", "an EC2 instance").map(Self)
    }
}

impl Display for VolumeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Display for InstanceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The zone in an in-tree ID. A `providerID` has it after a third slash.
pub fn zone_in(text: &str) -> Option<&str> {
    let (zone, _) = text
        .strip_prefix("aws://")?
        .trim_matches('/')
        .split_once('/')?;
    Some(zone)
}

fn parse(text: &str, prefix: &str, what: &str) -> Result<String> {
    let id = match text
        .strip_prefix("aws://")
        .map(|path| path.trim_matches('/'))
    {
        Some(path) => path.split_once('/').map_or(path, |(_, id)| id),
        None => text,
    };
    let is_number = |digits: &str| {
        (1..=32).contains(&digits.len())
            && digits
                .bytes()
                .all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
    };
    match id.strip_prefix(prefix).is_some_and(is_number) {
        true => Ok(id.to_owned()),
        false => Err(Kind::NotFound.error(format!("{text:?} is not the ID of {what}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_tree_spellings_name_the_same_thing() {
        for text in [
            "vol-0a1",
            "aws://us-east-1a/vol-0a1",
            "aws:///vol-0a1",
            "aws:////vol-0a1/",
        ] {
            assert_eq!(text.parse::<VolumeId>().unwrap().0, "vol-0a1");
        }
        assert_eq!(
            "aws:///us-east-1a/i-0b2".parse::<InstanceId>().unwrap().0,
            "i-0b2"
        );
        assert_eq!(zone_in("aws:///us-east-1a/i-0b2"), Some("us-east-1a"));
        assert_eq!(zone_in("aws:///i-0b2"), None);
        for text in [
            "",
            "vol-",
            "i-0b2",
            "vol-../x",
            "aws://a/b/vol-0a1",
            "vol-0a1&Force=true",
        ] {
            assert!(text.parse::<VolumeId>().is_err(), "{text}");
        }
    }
}
