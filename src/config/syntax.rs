//! The syntax of Go's `flag` package.

use std::{ffi::OsString, vec};

use super::{
    Refusal,
    flags::{FLAGS, Given, IGNORED, Takes},
    values,
};

pub(super) fn parse(args: Vec<OsString>) -> Result<Given, Refusal> {
    let mut given = Given::default();
    for flag in FLAGS.iter().filter(|flag| !flag.default.is_empty()) {
        (flag.set)(&mut given, flag.default)
            .map_err(|why| invalid(flag.name, flag.default, why))?;
    }
    let not_text = |arg| Refusal::Usage(format!("the argument {arg:?} is not UTF-8"));
    let args = args
        .into_iter()
        .map(|arg| arg.into_string().map_err(not_text));
    let mut args = args.collect::<Result<Vec<_>, _>>()?.into_iter();

    let mut dropped = Vec::new();
    while let Some(arg) = args.next() {
        if arg == "--" {
            break;
        }
        let Some(flag) = arg.strip_prefix('-').filter(|rest| !rest.is_empty()) else {
            dropped.push(arg);
            break;
        };
        let flag = flag.strip_prefix('-').unwrap_or(flag);
        read_flag(&mut given, flag, &mut args)?;
    }
    dropped.extend(args);
    if let Some(refusal) = dropped.iter().find_map(|word| command(word)) {
        return Err(refusal);
    }
    if !dropped.is_empty() {
        given.warnings.push(format!(
            "Ignoring the arguments {dropped:?}: flags end at the first argument that is not one, \
             and a bool takes its value only after ="
        ));
    }
    Ok(given)
}

/// Go ignores stray words. Whoever types one of these does not want a second, live attacher.
fn command(word: &str) -> Option<Refusal> {
    match word.to_ascii_lowercase().as_str() {
        "help" => Some(Refusal::Help),
        "version" => Some(Refusal::Version),
        name @ ("status" | "check") => Some(Refusal::Usage(format!(
            "a command comes before its flags: csi-attacher {name} [flags]"
        ))),
        _ => None,
    }
}

fn read_flag(
    given: &mut Given,
    arg: &str,
    rest: &mut vec::IntoIter<String>,
) -> Result<(), Refusal> {
    let (name, attached) = match arg.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (arg, None),
    };
    let mut value = |is_bool: bool| match attached {
        Some(value) => Ok(value.to_owned()),
        None if is_bool => Ok("true".to_owned()),
        None => (rest.next()).ok_or_else(|| Refusal::Usage(format!("--{name} needs a value"))),
    };
    if let Some(flag) = FLAGS.iter().find(|flag| flag.name == name) {
        let value = value(flag.value.is_empty())?;
        (flag.set)(given, &value).map_err(|why| invalid(name, &value, why))
    } else if let Some((_, takes, reason)) = IGNORED.iter().find(|row| row.0.contains(&name)) {
        let value = value(*takes == Takes::Bool)?;
        let warning = format!("--{name} has no effect: {reason}");
        given.warnings.push(warning);
        let checked = match takes {
            Takes::Bool => values::boolean(&value).map(drop),
            Takes::Duration => values::duration(&value).map(drop),
            Takes::Text => Ok(()),
        };
        checked.map_err(|why| invalid(name, &value, why))
    } else if matches!(name, "h" | "help") {
        Err(Refusal::Help)
    } else {
        let name = name.escape_debug();
        Err(Refusal::Usage(format!("unknown flag --{name}")))
    }
}

pub(super) fn invalid(name: &str, value: &str, why: &str) -> Refusal {
    Refusal::Usage(format!("invalid value {value:?} for --{name}: {why}"))
}
