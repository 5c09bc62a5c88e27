//! The text of `--help`.

use super::flags::{FLAGS, IGNORED};

const WIDTH: usize = 80;

const INTRODUCTION: &str = "\
Attaches and detaches the volumes of a CSI driver, as VolumeAttachments ask.

Usage:
  csi-attacher [flags]          Run the sidecar
  csi-attacher status [flags]   Show what is waiting, and why
  csi-attacher check [flags]    Check an installation

Flags use Go's syntax: one dash or two, and a value after = or a space. A bool
takes its value only after =. The two subcommands have their own --help.
";

pub(crate) fn help() -> String {
    let mut text = String::from(INTRODUCTION);
    for group in FLAGS.chunk_by(|a, b| a.group == b.group) {
        text += &format!("\n{}:\n", group[0].group);
        for flag in group {
            text += &match (flag.value, flag.default) {
                ("", _) => format!("  --{}\n", flag.name),
                (value, "") => format!("  --{} <{value}>\n", flag.name),
                (value, default) => format!("  --{} <{value}>  (default {default})\n", flag.name),
            };
            text += &wrap("      ", flag.help.split(' '));
        }
    }
    text += "\nAccepted with a warning, and without effect:\n";
    let ignored = IGNORED.iter().flat_map(|(names, ..)| *names);
    text += &wrap("  ", ignored.map(|name| format!("--{name}")));
    text
}

fn wrap(indent: &str, words: impl Iterator<Item = impl AsRef<str>>) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        let word = word.as_ref();
        match lines.last_mut() {
            Some(line) if line.len() + 1 + word.len() <= WIDTH => line.extend([" ", word]),
            _ => lines.push(format!("{indent}{word}")),
        }
    }
    lines.join("\n") + "\n"
}
