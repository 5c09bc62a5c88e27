//! One event as one line of text or JSON.

use std::{
    error::Error,
    fmt::{self, Display, Formatter, Write},
    process,
};

use jiff::Timestamp;
use tracing::{
    Event, Level, Metadata,
    field::{Field, Visit},
};

use crate::model::text::{is_unsafe, with_causes};

/// The target of each gRPC message, which needs `-v=5`.
pub(crate) const GRPC_TARGET: &str = "csi_attacher::grpc";

pub(super) struct Line {
    site: &'static Metadata<'static>,
    time: Timestamp,
    message: String,
    /// Each value is written as JSON already, which suits the text format too.
    fields: Vec<(&'static str, String)>,
}

impl Line {
    pub(super) fn new(event: &Event<'_>, time: Timestamp) -> Self {
        let mut line = Self {
            site: event.metadata(),
            time,
            message: String::new(),
            fields: Vec::new(),
        };
        event.record(&mut line);
        line.fields.sort_by_key(|(key, _)| *key != "err");
        line
    }

    pub(super) fn text(&self) -> String {
        let severity = match *self.site.level() {
            Level::ERROR => 'E',
            Level::WARN => 'W',
            _ => 'I',
        };
        let mut text = format!(
            "{severity}{} {:7} {}] {}",
            self.time.strftime("%m%d %H:%M:%S.%6f"),
            process::id(),
            self.caller(),
            Quoted(&self.message),
        );
        for (key, value) in &self.fields {
            text.extend([" ", key, "=", value]);
        }
        text + "\n"
    }

    pub(super) fn json(&self) -> String {
        let micros = self.time.as_microsecond();
        let mut text = format!(
            r#"{{"ts":{}.{:03},"caller":{},"msg":{}"#,
            micros / 1000,
            (micros % 1000).abs(),
            Quoted(&self.caller()),
            Quoted(&self.message),
        );
        // As in klog, an error is the line without a verbosity.
        if *self.site.level() != Level::ERROR {
            text += &format!(r#","v":{}"#, verbosity(self.site));
        }
        for (key, value) in &self.fields {
            let taken = ["ts", "caller", "msg", "v"].contains(key);
            text.extend([",\"", key, if taken { "_" } else { "" }, "\":", value]);
        }
        text + "}\n"
    }

    fn caller(&self) -> String {
        format!("{}:{}", source(self.site), self.site.line().unwrap_or(0))
    }

    fn push(&mut self, field: &Field, value: &dyn Display) {
        self.fields.push((field.name(), value.to_string()));
    }
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => value.clone_into(&mut self.message),
            _ => self.push(field, &Quoted(value)),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_error(&mut self, field: &Field, value: &(dyn Error + 'static)) {
        self.record_str(field, &with_causes(value));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.push(field, &value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.push(field, &value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.push(field, &value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        if value.is_finite() {
            self.push(field, &value);
        } else {
            self.record_debug(field, &value);
        }
    }
}

pub(super) fn verbosity(site: &Metadata<'_>) -> u32 {
    match *site.level() {
        Level::TRACE if site.target() == GRPC_TARGET => 5,
        Level::TRACE => 4,
        Level::DEBUG => 2,
        _ => 0,
    }
}

/// The file's path below `src/`, since `mod.rs` alone says nothing.
pub(super) fn source<'a>(site: &Metadata<'a>) -> &'a str {
    let file = site.file().unwrap_or("?");
    file.rsplit_once("src/").map_or(file, |(_, below)| below)
}

/// A string literal of both JSON and Go, with nothing in it that could end a line or steer a terminal.
struct Quoted<'a>(&'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let is_plain = |byte| matches!(byte, b' '..=b'~') && byte != b'"' && byte != b'\\';
        if self.0.bytes().all(is_plain) {
            return write!(f, "\"{}\"", self.0);
        }
        f.write_char('"')?;
        for c in self.0.chars() {
            match c {
                '"' | '\\' => write!(f, "\\{c}")?,
                '\n' => f.write_str("\\n")?,
                '\t' => f.write_str("\\t")?,
                _ if is_unsafe(c) => write!(f, "\\u{:04x}", u32::from(c))?,
                _ => f.write_char(c)?,
            }
        }
        f.write_char('"')
    }
}
