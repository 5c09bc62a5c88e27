//! Text from the cluster, made safe for a terminal and for a shell.

use std::borrow::Cow;
use std::fmt::Write;

use jiff::SignedDuration;
use serde::Serialize;

use crate::model::text::is_unsafe;

/// One line that a terminal shows and does not obey.
pub(super) fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            line.extend(c.escape_default());
        } else {
            line.push(c);
        }
    }
    line
}

/// JSON on one line, as safe to print as [`printable`] text.
pub(super) fn json(value: &impl Serialize) -> serde_json::Result<String> {
    let mut line = String::new();
    for c in serde_json::to_string(value)?.chars() {
        if is_unsafe(c) {
            let _ = write!(line, "\\u{:04x}", u32::from(c));
        } else {
            line.push(c);
        }
    }
    Ok(line + "\n")
}

/// One shell word.
pub(super) fn quote(word: &str) -> String {
    let word = printable(word);
    // Only a NUL cannot be quoted, and it is escaped by now.
    shlex::try_quote(&word)
        .map(Cow::into_owned)
        .unwrap_or_default()
}

pub(super) fn age(age: SignedDuration) -> String {
    match age.as_secs().max(0) {
        s @ ..120 => format!("{s}s"),
        s @ ..7_200 => format!("{}m", s / 60),
        s @ ..172_800 => format!("{}h", s / 3_600),
        s => format!("{}d", s / 86_400),
    }
}

/// Aligned columns. The last is not padded, so it may be long.
pub(super) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = rows
        .into_iter()
        .map(|row| row.map(|cell| printable(&cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|i| {
        rows.iter()
            .map(|row| row[i].chars().count())
            .max()
            .unwrap_or(0)
    });
    let mut out = String::new();
    for row in &rows {
        for (cell, width) in row.iter().zip(widths).take(N - 1) {
            out.push_str(cell);
            out.push_str(&" ".repeat(width + 2 - cell.chars().count()));
        }
        out.push_str(&row[N - 1]);
        out.push('\n');
    }
    out
}

/// What the operator should do, in order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub(super) struct Step {
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
}

impl Step {
    pub fn say(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            command: None,
        }
    }

    pub fn run(text: impl Into<String>, command: String) -> Self {
        Self {
            text: text.into(),
            command: Some(command),
        }
    }

    pub fn render(&self, indent: &str, out: &mut String) {
        let _ = writeln!(out, "{indent}{}", printable(&self.text));
        if let Some(command) = &self.command {
            let _ = writeln!(out, "{indent}  {}", printable(command));
        }
    }
}

/// Builds suggested commands. They repeat what chose the cluster, so that a pasted
/// command never acts on another one.
#[derive(Default)]
pub(super) struct Kubectl {
    /// The variable `KUBECONFIG`, if it was used.
    pub files: Option<String>,
    pub flags: Vec<String>,
}

impl Kubectl {
    pub fn command(&self, args: &[&str]) -> String {
        self.line(
            "kubectl",
            self.flags
                .iter()
                .map(String::as_str)
                .chain(args.iter().copied()),
        )
    }

    /// One of our own commands, which take the flags last.
    pub fn own(&self, args: &[&str]) -> String {
        self.line(
            "csi-attacher",
            args.iter()
                .copied()
                .chain(self.flags.iter().map(String::as_str)),
        )
    }

    fn line<'a>(&self, program: &str, words: impl Iterator<Item = &'a str>) -> String {
        let start = match &self.files {
            Some(files) => format!("KUBECONFIG={} {program}", quote(files)),
            None => program.to_owned(),
        };
        words.fold(start, |line, word| format!("{line} {}", quote(word)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn escape_sequences_and_line_breaks_are_shown_not_obeyed() {
        assert_eq!(
            printable("\x1b[2Jé\r\n\u{9b}\u{202e}"),
            r"\u{1b}[2Jé\r\n\u{9b}\u{202e}"
        );
    }

    #[test]
    fn ages_use_the_largest_unit_that_keeps_two_of_it() {
        let ages = [-3, 119, 120, 7_199, 7_200, 172_800].map(|s| age(SignedDuration::from_secs(s)));
        assert_eq!(ages, ["0s", "119s", "2m", "119m", "2h", "2d"]);
    }

    proptest! {
        #[test]
        fn a_shell_reads_each_word_of_a_command_back_whole(word in "[ -~]*") {
            let command = Kubectl::default().command(&["get", &word]);
            prop_assert_eq!(shlex::split(&command).unwrap(), ["kubectl", "get", &word]);
        }

        #[test]
        fn json_keeps_the_value_and_holds_no_control_character(text in any::<Vec<char>>()) {
            let text = String::from_iter(text);
            let line = json(&text).unwrap();
            prop_assert!(!line.trim_end_matches('\n').contains(is_unsafe));
            prop_assert_eq!(serde_json::from_str::<String>(&line).unwrap(), text);
        }
    }
}
