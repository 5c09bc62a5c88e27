//! Splits one page of a list into its items as it arrives, so that the page is never held.

/// The list is at depth 1, its only array at 2, and the items below.
const ITEM_DEPTH: usize = 3;

#[derive(Default)]
pub(super) struct Splitter {
    depth: usize,
    in_string: bool,
    escaped: bool,
    in_array: bool,
    /// The start of an item that the next chunk goes on with.
    partial: Vec<u8>,
    /// The list with its items left out.
    pub envelope: Vec<u8>,
}

impl Splitter {
    /// Bytes kept from earlier chunks.
    pub fn held(&self) -> usize {
        self.partial.len() + self.envelope.len()
    }

    /// Only finds the items' ends. Whether they and the envelope are JSON is for their parser to say.
    pub fn feed<E>(
        &mut self,
        chunk: &[u8],
        mut item: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut start = 0;
        for (at, &byte) in chunk.iter().enumerate() {
            let was_in_array = self.in_array;
            if self.in_string {
                self.in_string = self.escaped || byte != b'"';
                self.escaped = !self.escaped && byte == b'\\';
            } else if byte == b'"' {
                self.in_string = true;
            } else if matches!(byte, b'{' | b'[') {
                self.depth += 1;
                self.in_array |= byte == b'[' && self.depth == ITEM_DEPTH - 1;
                if self.depth == ITEM_DEPTH {
                    start = at;
                }
            } else if matches!(byte, b'}' | b']') {
                if self.in_array && self.depth == ITEM_DEPTH {
                    self.partial.extend_from_slice(&chunk[start..=at]);
                    item(&self.partial)?;
                    self.partial.clear();
                }
                self.depth = self.depth.saturating_sub(1);
                self.in_array &= self.depth > 1;
            }
            if !(was_in_array && self.in_array) {
                self.envelope.push(byte);
            }
        }
        if self.in_array && self.depth >= ITEM_DEPTH {
            self.partial.extend_from_slice(&chunk[start..]);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::{Value, json};

    use super::*;

    fn split(page: &[u8], chunk_size: usize) -> serde_json::Result<(Vec<Value>, Value)> {
        let (mut splitter, mut items) = (Splitter::default(), Vec::new());
        for chunk in page.chunks(chunk_size) {
            splitter.feed(chunk, |item| {
                serde_json::from_slice(item).map(|item| items.push(item))
            })?;
        }
        Ok((items, serde_json::from_slice(&splitter.envelope)?))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn items_come_out_whole_wherever_the_chunks_end(texts in prop::collection::vec(r#"[\\"\[\]{},é ]{0,8}"#, 0..6), size in 1usize..90, pretty: bool) {
            let items: Vec<Value> = texts.iter().map(|text| json!({ text: [{ "a": text }, []] })).collect();
            let list = |items: &[Value]| json!({ "items": items, "metadata": { "continue": texts.concat(), "more": { "a": [1] } } });
            let page = if pretty { format!("{:#}", list(&items)) } else { list(&items).to_string() };
            prop_assert_eq!(split(page.as_bytes(), size).unwrap(), (items, list(&[])));
        }

        #[test]
        fn a_page_that_breaks_off_is_no_page(length in 0usize..48) {
            let page = br#"{"metadata":{},"items":[{"a":"b"},{"c":["d"]},{}]}"#;
            prop_assert!(split(&page[..length], 7).is_err());
        }
    }
}
