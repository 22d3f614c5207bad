//! The INI dialect of Go's gcfg, in which cloud configs are written.

use std::iter::Peekable;
use std::str::Chars;

/// One key, or with an empty key the header of a section.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Entry {
    pub line: usize,
    pub section: String,
    pub subsection: Option<String>,
    pub key: String,
    /// `None` for a key without `=`.
    pub value: Option<String>,
}

/// A line number, and what is wrong there.
pub(super) type Mistake = (usize, String);

/// Reads all entries in order.
pub(super) fn parse(text: &str) -> Result<Vec<Entry>, Mistake> {
    let mut entries = Vec::new();
    let mut header: Option<Entry> = None;
    let mut lines = (1..).zip(text.lines());
    while let Some((line, text)) = lines.next() {
        let text = text.trim_start();
        // Otherwise a leading comment would hide the rest of a file with CR line endings.
        if text.trim_end().contains('\r') {
            return Err((line, "a line ends with a bare CR; save the file with LF or CRLF".into()));
        }
        if is_blank(text) {
            continue;
        }
        let entry = match (text.strip_prefix('['), &header) {
            (Some(rest), _) => section(rest).inspect(|entry| header = Some(entry.clone())),
            (None, Some(header)) => assignment(header, text, &mut lines.by_ref().map(|l| l.1)),
            (None, None) => Err("expected a section such as [Global] before the first key".into()),
        };
        entries.push(Entry { line, ..entry.map_err(|why| (line, why))? });
    }
    Ok(entries)
}

fn is_blank(text: &str) -> bool {
    matches!(text.trim_start().chars().next(), None | Some(';' | '#'))
}

/// Splits a leading name off.
fn name(text: &str) -> Result<(&str, &str), String> {
    let end = text.find(|c: char| c.is_whitespace() || "=]\";#".contains(c));
    let (name, rest) = text.split_at(end.unwrap_or(text.len()));
    if name.starts_with(char::is_alphabetic)
        && name.chars().all(|c| c.is_alphanumeric() || c == '-')
    {
        Ok((name, rest.trim_start()))
    } else {
        Err(format!("{name:?} is not a name: a letter, then letters, digits or \"-\""))
    }
}

fn section(text: &str) -> Result<Entry, String> {
    let (section, rest) = name(text.trim_start())?;
    let mut rest = rest.chars().peekable();
    let subsection = rest.next_if_eq(&'"').map(|_| quoted(&mut rest)).transpose()?;
    if subsection.as_deref() == Some("") {
        return Err(format!("[{section}]: the name in quotes is empty"));
    }
    if !rest.collect::<String>().trim_start().strip_prefix(']').is_some_and(is_blank) {
        return Err(format!("[{section}]: expected \"]\" and the end of the line"));
    }
    Ok(Entry { section: section.into(), subsection, ..Entry::default() })
}

fn assignment<'a>(
    header: &Entry,
    text: &'a str,
    more: &mut impl Iterator<Item = &'a str>,
) -> Result<Entry, String> {
    let (key, rest) = name(text)?;
    let value = match rest.strip_prefix('=') {
        Some(rest) => Some(value(rest, more).map_err(|why| format!("{key}: {why}"))?),
        None if is_blank(rest) => None,
        None => return Err(format!("{key}: expected \"=\"")),
    };
    Ok(Entry { key: key.into(), value, ..header.clone() })
}

fn value<'a>(text: &'a str, more: &mut impl Iterator<Item = &'a str>) -> Result<String, String> {
    let mut chars = text.trim_start().chars().peekable();
    let mut value = String::new();
    // The length of the value without unquoted trailing spaces.
    let mut kept = 0;
    while let Some(c) = chars.next() {
        match c {
            ';' | '#' => break,
            '"' => value += &quoted(&mut chars)?,
            '\\' => match chars.next() {
                Some('"') => value.push('"'),
                None => {
                    chars = more.next().unwrap_or_default().chars().peekable();
                    continue;
                }
                Some(_) => return Err("a backslash belongs inside double quotes".into()),
            },
            _ => value.push(c),
        }
        if !c.is_whitespace() {
            kept = value.len();
        }
    }
    value.truncate(kept);
    Ok(value)
}

/// Reads up to and including the closing quote.
fn quoted(chars: &mut Peekable<Chars>) -> Result<String, String> {
    let mut text = String::new();
    loop {
        text.push(match chars.next().ok_or("the closing quote is missing")? {
            '"' => return Ok(text),
            '\\' => match chars.next() {
                Some('n') => '\n',
                Some('t') => '\t',
                Some(c @ ('\\' | '"')) => c,
                _ => return Err(r#"the only escapes are \\, \", \n and \t"#.into()),
            },
            c => c,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_trimmed_unquoted_and_continued() {
        for (typed, meant) in [
            ("  a b  ; note", "a b"),
            ("a#b", "a"),
            (r#"" a;b " "#, " a;b "),
            (r#"x"\t\\"\"y"#, "x\t\\\"y"),
            ("one\\\r\ntwo", "onetwo"),
            ("", ""),
        ] {
            let entries = parse(&format!("[s]\r\nk ={typed}\r\n")).unwrap();
            assert_eq!(entries[1].value.as_deref(), Some(meant), "{typed}");
        }
    }

    #[test]
    fn bad_syntax_is_refused_with_its_line() {
        for bad in ["[a.b]", "[a \"\"]", "[a", "a_b=1", "k v", "k=\"open", r"k=a\b", "=1"] {
            assert_eq!(parse(&format!("[s]\n{bad}")).unwrap_err().0, 2, "{bad}");
        }
        assert_eq!(parse("k=v").unwrap_err().0, 1);
        assert!(parse("; note\r[s]\rk=v\r").unwrap_err().1.contains("bare CR"));
    }

    proptest::proptest! {
        #[test]
        fn no_text_makes_the_parser_panic(text in r#"[\[\]a"\\=;# \n\ré.-]{0,40}"#) {
            drop(parse(&format!("[s]\n{text}")));
        }
    }
}
