//! Flag values, by the grammars of Go's `strconv` and `time` packages.

/// An error says what was expected.
pub(super) type Parsed<T> = Result<T, &'static str>;

/// A Go duration, which may be negative.
pub(super) type Nanos = i64;

pub(super) fn boolean(text: &str) -> Parsed<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("expected true or false"),
    }
}

fn split_sign(text: &str) -> (bool, &str) {
    match text.strip_prefix('-') {
        Some(rest) => (true, rest),
        None => (false, text.strip_prefix('+').unwrap_or(text)),
    }
}

pub(super) fn unsigned(text: &str) -> Parsed<u64> {
    const EXPECTED: &str = "expected a whole number without a sign, of at most 64 bits";
    let (radix, digits) = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &text[2..]),
        [b'0', b'o' | b'O', ..] => (8, &text[2..]),
        [b'0', b'b' | b'B', ..] => (2, &text[2..]),
        [b'0', ..] => (8, text),
        _ => (10, text),
    };
    // An underscore stands between two digits, or between the prefix and a digit.
    let misplaced = text.starts_with('_') || text.ends_with('_') || text.contains("__");
    if misplaced || digits.contains('+') {
        return Err(EXPECTED);
    }
    u64::from_str_radix(&digits.replace('_', ""), radix).map_err(|_| EXPECTED)
}

pub(super) fn integer(text: &str) -> Parsed<i64> {
    const EXPECTED: &str = "expected a whole number of at most 64 bits";
    let (negative, digits) = split_sign(text);
    let size = i128::from(unsigned(digits).map_err(|_| EXPECTED)?);
    i64::try_from(if negative { -size } else { size }).map_err(|_| EXPECTED)
}

pub(super) fn float(text: &str) -> Parsed<f64> {
    let between_digits = text.match_indices('_').all(|(at, _)| {
        let digit = |c: char| c.is_ascii_digit();
        text[..at].ends_with(digit) && text[at + 1..].starts_with(digit)
    });
    let number = text.replace('_', "").parse::<f64>().ok();
    number
        .filter(|number| between_digits && !number.is_nan())
        .ok_or("expected a number")
}

/// A verbosity, which is always decimal.
pub(super) fn level(text: &str) -> Parsed<u32> {
    text.parse().map_err(|_| "expected a level such as 2")
}

pub(super) fn duration(text: &str) -> Parsed<Nanos> {
    const EXPECTED: &str = "expected a duration such as 500ms, 15s or 1h30m";
    const TOO_LONG: &str = "a duration is at most 292 years";
    let (negative, mut rest) = split_sign(text);
    if rest == "0" {
        return Ok(0);
    }
    let numeric = |c: char| c == '.' || c.is_ascii_digit();
    let mut total = 0_i128;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c)).ok_or(EXPECTED)?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let unit: i128 = match unit {
            "ns" => 1,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1_000,
            "ms" => 1_000_000,
            "s" => 1_000_000_000,
            "m" => 60_000_000_000,
            "h" => 3_600_000_000_000,
            _ => return Err(EXPECTED),
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
            return Err(EXPECTED);
        }
        let whole: u64 = format!("0{whole}").parse().map_err(|_| TOO_LONG)?;
        let digits = fraction.bytes().rev().map(|digit| i128::from(digit - b'0'));
        let fraction = digits.fold(0, |smaller, digit| (digit * unit + smaller) / 10);
        total = total.saturating_add(i128::from(whole) * unit + fraction);
        rest = tail;
        if rest.is_empty() {
            return Nanos::try_from(if negative { -total } else { total }).map_err(|_| TOO_LONG);
        }
    }
}

/// `key:value,key:value`.
pub(super) fn labels(text: &str) -> Parsed<Vec<(String, String)>> {
    let label = |item: &str| match item.split_once(':') {
        Some((key, value)) if !value.contains(':') => Ok((key.into(), value.into())),
        _ => Err("expected key:value,key:value"),
    };
    text.split_terminator(',').map(label).collect()
}

/// `Name=bool,Name=bool`.
pub(super) fn gates(text: &str) -> Parsed<Vec<(String, bool)>> {
    const EXPECTED: &str = "expected Name=true,Name=false";
    let gate = |item: &str| {
        let (name, on) = item.split_once('=').ok_or(EXPECTED)?;
        Ok((
            name.trim().into(),
            boolean(on.trim()).map_err(|_| EXPECTED)?,
        ))
    };
    let items = text.split(',').filter(|item| !item.trim().is_empty());
    items.map(gate).collect()
}

/// `pattern=N,pattern=N`.
pub(super) fn modules(text: &str) -> Parsed<Vec<(String, u32)>> {
    const EXPECTED: &str = "expected pattern=N,pattern=N";
    let module = |item: &str| match item.split_once('=') {
        Some((pattern, verbosity)) if !pattern.is_empty() => {
            Ok((pattern.into(), level(verbosity).map_err(|_| EXPECTED)?))
        }
        _ => Err(EXPECTED),
    };
    let items = text.split(',').filter(|item| !item.is_empty());
    items.map(module).collect()
}
