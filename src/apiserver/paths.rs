//! The paths of requests. A name never leaves its own segment, whatever it holds.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub(crate) const CORE: &str = "/api/v1";
pub(crate) const COORDINATION: &str = "/apis/coordination.k8s.io/v1";

pub(crate) fn collection(api: &str, namespace: Option<&str>, resource: &str) -> String {
    match namespace {
        Some(namespace) => format!("{api}/namespaces/{}/{resource}", escape(namespace)),
        None => format!("{api}/{resource}"),
    }
}

pub(crate) fn object(collection: &str, name: &str) -> String {
    format!("{collection}/{}", escape(name))
}

/// `path` may have a query already.
pub(crate) fn with_query(path: &str, key: &str, value: &str) -> String {
    let joint = if path.contains('?') { '&' } else { '?' };
    format!("{path}{joint}{key}={}", escape(value))
}

fn escape(text: &str) -> String {
    const UNSAFE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
    // A leading dot could spell `..`.
    let dotted = text.starts_with('.');
    utf8_percent_encode(text, if dotted { NON_ALPHANUMERIC } else { UNSAFE }).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_path_segment_nor_a_value_its_query() {
        assert_eq!(object("/pvs", "pv-1.a"), "/pvs/pv-1.a");
        assert_eq!(object("/pvs", ".."), "/pvs/%2E%2E");
        assert_eq!(object("/pvs", "a/../x?y=é"), "/pvs/a%2F..%2Fx%3Fy%3D%C3%A9");
        assert_eq!(
            collection(CORE, Some("a/b"), "pods"),
            "/api/v1/namespaces/a%2Fb/pods"
        );
        assert_eq!(with_query("/pvs?a=1", "b", "2&c"), "/pvs?a=1&b=2%26c");
    }
}
