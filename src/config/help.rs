//! The text of `--help`.

use super::flags::{FLAGS, IGNORED};
use crate::model::text::wrap;

const WIDTH: usize = 80;

const INTRODUCTION: &str = "\
Attaches and detaches the volumes of a CSI driver, as VolumeAttachments ask.

Usage:
  csi-attacher [flags]          Run the sidecar
  csi-attacher status [flags]   Show what is waiting, and why
  csi-attacher check [flags]    Check an installation
  csi-attacher completion SHELL Print a script that completes those two

Flags use Go's syntax: one dash or two, and a value after = or a space. A bool
takes its value only after =. The subcommands have their own --help.
";

pub(crate) fn help() -> String {
    let mut text = String::from(INTRODUCTION);
    for group in FLAGS.chunk_by(|a, b| a.group == b.group) {
        text += &format!("\n{}:\n", group[0].group);
        for flag in group {
            text += &match (flag.value, flag.default) {
                ("", "true") => format!("  --{}  (default true)\n", flag.name),
                ("", _) => format!("  --{}\n", flag.name),
                (value, "") => format!("  --{} <{value}>\n", flag.name),
                (value, default) => format!("  --{} <{value}>  (default {default})\n", flag.name),
            };
            text += &wrap("      ", flag.help, WIDTH);
        }
    }
    text += "\nAccepted with a warning, and without effect:\n";
    let ignored = IGNORED.iter().flat_map(|(names, ..)| *names);
    let ignored = Vec::from_iter(ignored.map(|name| format!("--{name}")));
    text + &wrap("  ", &ignored.join(" "), WIDTH)
}
