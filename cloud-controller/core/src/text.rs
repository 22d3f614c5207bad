//! Shortens messages that quote long user input.

use std::fmt::Display;

/// The most bytes that are kept of a message's start, and of its end.
const KEPT: usize = 500;
const GAP: &str = " [...] ";

/// The message, without its middle if it is long. The start names the subject and the end the fix.
pub fn abridge(message: impl Display) -> String {
    let mut text = message.to_string();
    if text.len() > 2 * KEPT + GAP.len() {
        let middle = text.floor_char_boundary(KEPT)..text.ceil_char_boundary(text.len() - KEPT);
        text.replace_range(middle, GAP);
    }
    text
}
