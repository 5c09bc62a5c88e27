//! How a volume is to be used, checked.

use csi_proto::VolumeCapability;
use csi_proto::volume_capability::access_mode::Mode;
use csi_proto::volume_capability::{AccessType, MountVolume};

use crate::backend::Features;
use crate::error::{Error, Kind, Result};
use crate::host::filesystem::FileSystem;

const MAX_OPTION_BYTES: usize = 4096;

/// These make `mount` do something other than mount the device, or touch another path.
const FORBIDDEN_OPTIONS: [&str; 14] = [
    "bind",
    "rbind",
    "move",
    "remount",
    "loop",
    "offset",
    "sizelimit",
    "helper",
    "uhelper",
    "source",
    "journal_dev",
    "journal_path",
    "logdev",
    "rtdev",
];

pub struct Capability {
    pub form: Form,
    pub read_only: bool,
    pub many_nodes: bool,
}

pub enum Form {
    Block,
    Mount {
        file_system: Option<FileSystem>,
        options: Vec<String>,
    },
}

impl Capability {
    /// A well-formed capability that no back end supports is `Refused`, the node's code for it.
    pub fn parse(capability: Option<&VolumeCapability>) -> Result<Self> {
        let missing = |field| Kind::Invalid.error(format!("{field} is missing"));
        let capability = capability.ok_or_else(|| missing("volume_capability"))?;
        let (read_only, many_nodes) = match capability
            .access_mode
            .ok_or_else(|| missing("access_mode"))?
            .mode()
        {
            Mode::SingleNodeWriter | Mode::SingleNodeSingleWriter | Mode::SingleNodeMultiWriter => {
                (false, false)
            }
            Mode::SingleNodeReaderOnly => (true, false),
            Mode::MultiNodeReaderOnly => (true, true),
            mode => return Err(unsupported(format!("access mode {}", mode.as_str_name()))),
        };
        let form = match capability
            .access_type
            .as_ref()
            .ok_or_else(|| missing("access_type"))?
        {
            AccessType::Block(_) => Form::Block,
            AccessType::Mount(mount) => parse_mount(mount)?,
        };
        Ok(Self {
            form,
            read_only,
            many_nodes,
        })
    }

    /// Also `Refused` if this back end cannot provide it.
    pub fn parse_for(features: &Features, capability: Option<&VolumeCapability>) -> Result<Self> {
        let capability = Self::parse(capability)?;
        if capability.many_nodes && !features.many_readers {
            return Err(unsupported("access from several nodes".into()));
        }
        Ok(capability)
    }
}

/// The controller's code for an unsupported capability.
pub fn as_invalid(error: Error) -> Error {
    Kind::Invalid.error(error)
}

fn unsupported(what: String) -> Error {
    Kind::Refused.error(format!("{what} is not supported"))
}

fn parse_mount(mount: &MountVolume) -> Result<Form> {
    let file_system = match mount.fs_type.as_str() {
        "" => None,
        name => Some(
            FileSystem::named(name).ok_or_else(|| unsupported(format!("file system {name:?}")))?,
        ),
    };
    let list = mount.mount_flags.join(",");
    if list.len() > MAX_OPTION_BYTES || list.contains(char::is_control) {
        return Err(Kind::Invalid.error(format!(
            "mount options must be text of at most {MAX_OPTION_BYTES} bytes"
        )));
    }
    // An open quote would swallow the `ro` that follows.
    if list.matches('"').count() % 2 == 1 {
        return Err(Kind::Invalid.error("a mount option has an unclosed quote"));
    }
    // A quoted value with commas, as SELinux has, is split here and joined again for `mount`.
    let options: Vec<_> = list
        .split(',')
        .filter(|option| !option.is_empty())
        .map(str::to_owned)
        .collect();
    for option in &options {
        let key = option
            .split_once('=')
            .map_or(option.as_str(), |(key, _)| key);
        if FORBIDDEN_OPTIONS.contains(&key)
            || key.to_ascii_lowercase().starts_with("x-mount.")
            || key.starts_with("verity.")
        {
            return Err(Kind::Invalid.error(format!("mount option {key} is not allowed")));
        }
    }
    Ok(Form::Mount {
        file_system,
        options,
    })
}
