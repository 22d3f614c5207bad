//! The templates in tags: fields, literals and the Go driver's functions, joined by pipes.

use cloud_api::Parameters;

/// The fields of a template, and what the sidecars call them.
const FIELDS: [(&str, &str); 6] = [
    (".PVCName", "pvc/name"),
    (".PVCNamespace", "pvc/namespace"),
    (".PVName", "pv/name"),
    (".VolumeSnapshotName", "volumesnapshot/name"),
    (".VolumeSnapshotNamespace", "volumesnapshot/namespace"),
    (".VolumeSnapshotContentName", "volumesnapshotcontent/name"),
];

#[derive(Debug, PartialEq)]
pub(super) enum Problem {
    /// The template is invalid for every PVC.
    Unsupported(String),
    /// It uses an index or a range that this PVC's names do not have.
    OutOfRange,
}

fn unsupported(what: &str) -> Problem {
    Problem::Unsupported(what.into())
}

pub(super) fn fill(template: &str, parameters: &Parameters) -> Result<String, Problem> {
    let mut filled = String::new();
    let mut rest = template;
    while let Some((before, action)) = rest.split_once("{{") {
        let (value, after) = pipeline(action, parameters)?;
        filled.extend([before, &value]);
        rest = after;
    }
    Ok(filled + rest)
}

/// The value of the action at the start of `text`, and what follows its `}}`.
fn pipeline<'a>(mut text: &'a str, parameters: &Parameters) -> Result<(String, &'a str), Problem> {
    let mut function = None;
    let mut arguments = Vec::new();
    let mut piped = None;
    loop {
        text = text.trim_start();
        if let Some(rest) = text.strip_prefix('|').or(text.strip_prefix("}}")) {
            arguments.extend(piped.take());
            let value = call(function.take(), &std::mem::take(&mut arguments))?;
            if text.starts_with('}') {
                return Ok((value, rest));
            }
            piped = Some(value);
            text = rest;
        } else if let Some(quoted) = text.strip_prefix('"') {
            let literal = quoted.split_once('"').filter(|(literal, _)| !literal.contains('\\'));
            let (literal, rest) = literal.ok_or_else(|| unsupported(text))?;
            arguments.push(literal.to_owned());
            text = rest;
        } else {
            let end = text.find([' ', '|', '}']).filter(|&end| end > 0);
            let (word, rest) = text.split_at(end.ok_or_else(|| unsupported("an unclosed {{"))?);
            match FIELDS.iter().find(|(field, _)| *field == word) {
                Some((_, key)) => {
                    arguments.push(parameters.metadata(key).unwrap_or_default().into())
                }
                None if word.parse::<i64>().is_ok() => arguments.push(word.into()),
                None if function.is_none() && arguments.is_empty() => function = Some(word),
                None => return Err(unsupported(word)),
            }
            text = rest;
        }
    }
}

fn call(function: Option<&str>, arguments: &[String]) -> Result<String, Problem> {
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let number = |text: &str| text.parse::<i64>().map_err(|_| unsupported(text));
    let position = |found: Option<usize>| found.map_or("-1".into(), |at| at.to_string());
    Ok(match (function, &arguments[..]) {
        (None, [value]) => (*value).into(),
        (Some("toUpper"), [text]) => text.to_uppercase(),
        (Some("toLower"), [text]) => text.to_lowercase(),
        (Some("contains"), [part, text]) => text.contains(part).to_string(),
        (Some("index"), [part, text]) => position(text.find(part)),
        (Some("lastIndex"), [part, text]) => position(text.rfind(part)),
        (Some("field"), [separator, index, text]) => {
            let index = usize::try_from(number(index)?).ok();
            index.and_then(|n| text.split(separator).nth(n)).ok_or(Problem::OutOfRange)?.into()
        }
        (Some("substring"), [start, end, text]) => {
            let start = usize::try_from(number(start)?).unwrap_or(0);
            let end = usize::try_from(number(end)?).unwrap_or(usize::MAX).min(text.len());
            text.get(start..end).ok_or(Problem::OutOfRange)?.into()
        }
        _ => return Err(unsupported(function.unwrap_or("an action without one value"))),
    })
}
