//! Finds the end of a JSON string, list or object without validating it, in constant memory.

/// How far into a value that is being skipped the input has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Skip {
    /// The number of lists and objects that are open.
    depth: u32,
    is_in_string: bool,
    follows_backslash: bool,
}

impl Skip {
    /// Starts after the first byte of a value: a quote, a bracket or a brace.
    pub fn after(opener: u8) -> Self {
        let is_in_string = opener == b'"';
        Self { depth: u32::from(!is_in_string), is_in_string, follows_backslash: false }
    }

    /// Reads a piece. If the value ends in it, returns how many of its bytes belong to the value.
    pub fn find_end(&mut self, input: &[u8]) -> Option<usize> {
        for (at, byte) in input.iter().enumerate() {
            match (byte, self.is_in_string) {
                _ if self.follows_backslash => self.follows_backslash = false,
                (b'\\', true) => self.follows_backslash = true,
                (b'"', _) => self.is_in_string = !self.is_in_string,
                (b'[' | b'{', false) => self.depth = self.depth.saturating_add(1),
                (b']' | b'}', false) => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if self.depth == 0 && !self.is_in_string {
                return Some(at + 1);
            }
        }
        None
    }
}
