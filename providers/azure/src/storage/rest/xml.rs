//! The XML of listings and errors, as a tree.

use percent_encoding::percent_decode_str;
use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::{BytesStart, Event};

/// A limit on nesting. Real responses are at most five deep.
const MAX_DEPTH: usize = 16;

#[derive(Default)]
pub(super) struct Element {
    pub name: String,
    pub text: String,
    pub children: Vec<Element>,
    /// Whether the text is percent-encoded, as Azure does for a name that XML cannot hold.
    encoded: bool,
}

impl Element {
    /// The root element; `None` if the document is malformed or truncated.
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        let mut reader =
            Reader::from_str(str::from_utf8(body).ok()?.trim_start_matches('\u{feff}'));
        let mut open = vec![Self::default()];
        while open.len() <= MAX_DEPTH {
            match reader.read_event().ok()? {
                Event::Start(tag) => open.push(Self::new(&tag)?),
                Event::Empty(tag) => open.last_mut()?.children.push(Self::new(&tag)?),
                Event::Text(text) => open.last_mut()?.text.push_str(&text),
                Event::GeneralRef(name) => {
                    open.last_mut()?.text.push_str(&unescape(&format!("&{};", &*name)).ok()?);
                }
                Event::End(_) => {
                    let mut element = open.pop()?;
                    if element.encoded {
                        element.text = percent_decode_str(&element.text).decode_utf8().ok()?.into();
                    }
                    open.last_mut()?.children.push(element);
                }
                Event::Eof if open.len() == 1 => return open.pop()?.children.pop(),
                Event::Eof => break,
                _ => {}
            }
        }
        None
    }

    fn new(tag: &BytesStart<'_>) -> Option<Self> {
        let encoded = tag.try_get_attribute("Encoded").ok()?.is_some_and(|it| it.value == "true");
        Some(Self { name: tag.name().0.into(), encoded, ..Self::default() })
    }

    pub(super) fn child(&self, name: &str) -> Option<&Self> {
        self.children.iter().find(|child| child.name.eq_ignore_ascii_case(name))
    }

    /// The text of a child, or nothing.
    pub(super) fn text_of(&self, name: &str) -> &str {
        self.child(name).map_or("", |child| &child.text)
    }
}
