//! Reads the objects of `-f` from files, directories and standard input, as kubectl does.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, UserMessageFormatter};

const MAX_BYTES: usize = 32 << 20;
/// More than a real file of `MAX_BYTES` has. It bounds the memory that the parsed form takes.
const MAX_VALUES: usize = 4_000_000;
const EXTENSIONS: [&str; 3] = ["json", "yaml", "yml"];
const STANDARD_INPUT: &str = "-";

/// The path itself, or the manifests in it if it is a directory, by name.
pub(super) fn list(path: &Path, recursive: bool) -> Result<Vec<PathBuf>> {
    if path == STANDARD_INPUT || !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = path.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries.with_context(|| format!("cannot read {}", path.display()))?;
    entries.sort_by_key(std::fs::DirEntry::file_name);
    let mut files = Vec::new();
    for entry in entries {
        let path = entry.path();
        let is_manifest = path.extension().is_some_and(|it| EXTENSIONS.iter().any(|e| it == *e));
        // A link to a directory is not followed, since it may lead in a circle.
        if recursive && entry.file_type()?.is_dir() {
            files.extend(list(&path, recursive)?);
        } else if is_manifest && !path.is_dir() {
            files.push(path);
        }
    }
    Ok(files)
}

/// The objects in a file, with each list replaced by its items.
pub(super) fn objects(path: &Path) -> Result<Vec<Value>> {
    let mut objects = Vec::new();
    for (number, document) in (1..).zip(parse(&read(path)?)?) {
        if !document.is_null() {
            flatten(document, &mut objects).with_context(|| format!("document {number}"))?;
        }
    }
    Ok(objects)
}

fn flatten(mut object: Value, objects: &mut Vec<Value>) -> Result<()> {
    let text = |key: &str| object[key].as_str().filter(|it| !it.is_empty()).map(str::to_owned);
    let (kind, version) =
        text("kind").zip(text("apiVersion")).context("it needs a kind and an apiVersion")?;
    ensure!(kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'), "{kind:?} is not a kind");
    let Some((item_kind, Value::Array(items))) =
        kind.strip_suffix("List").and_then(|it| Some((it, object.get_mut("items")?.take())))
    else {
        objects.push(object);
        return Ok(());
    };
    for mut item in items {
        // The items of a typed list, such as a ServiceList, may leave these out.
        if let Some(fields) = item.as_object_mut() {
            fields.entry("kind").or_insert(item_kind.into());
            fields.entry("apiVersion").or_insert(version.as_str().into());
        }
        flatten(item, objects)?;
    }
    Ok(())
}

fn read(path: &Path) -> Result<String> {
    let source: Box<dyn Read> = if path == STANDARD_INPUT {
        Box::new(std::io::stdin())
    } else {
        Box::new(std::fs::File::open(path)?)
    };
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is larger than the limit of 32 MiB");
    // Windows PowerShell writes UTF-16.
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok()
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).ok().map(str::to_owned),
    };
    text.context("it is not UTF-8 or UTF-16 text; save it as UTF-8")
}

fn parse(text: &str) -> Result<Vec<Value>> {
    // JSON objects may follow each other without `---`.
    if let Ok(objects) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(objects);
    }
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_documents: MAX_VALUES,
            max_nodes: MAX_VALUES,
            max_events: 2 * MAX_VALUES,
            enforce_alias_anchor_ratio: false,
        },
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        legacy_octal_numbers: true,
    };
    // The parser's message goes on to quote the file, which may hold Secrets too.
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| {
        let message = error.without_snippet().render_with_formatter(&UserMessageFormatter);
        anyhow!("{}", message.lines().next().unwrap_or_default())
    })
}
