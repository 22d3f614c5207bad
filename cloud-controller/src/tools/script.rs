//! The shell script that `orphans` prints.

use anyhow::Result;
use clap::builder::styling::AnsiColor;
use cloud_api::Orphan;

use super::output::{paint, plain};

const HEAD: &str = r#"#!/bin/sh
# Read this script before you run it. `check` reads the cloud again, and skips a deletion if the
# resource has come into use. The exit status is 1 if a deletion was skipped or failed.
incomplete=0
check() {
  name=$1 reason=$2
  shift 2
  answer=$("$@") || { answer=false reason='it could not be checked'; }
  [ "$answer" = true ] || { printf 'Skipped %s: %s\n' "$name" "$reason" >&2; return 1; }
}

"#;

/// Text from the cloud is either quoted or on a comment line, so it never runs.
pub(super) fn render(orphans: &[Orphan]) -> Result<String> {
    if orphans.is_empty() {
        return Ok("# No orphans.\n".into());
    }
    let mut script = HEAD.to_owned();
    for orphan in orphans {
        script += &entry(orphan)?;
    }
    let manual = orphans.iter().filter(|orphan| orphan.caution.is_some()).count();
    let total = orphans.len();
    script += &format!("# Orphans: {total}. Commented out: {manual}. Nothing was deleted.\n");
    Ok(script + "[ \"$incomplete\" = 0 ]\n")
}

fn entry(orphan: &Orphan) -> Result<String> {
    let title = plain(format_args!("{} {}", orphan.kind, orphan.name));
    let mut text = paint(format!("# {title}"), AnsiColor::Yellow);
    text += &format!("\n#   {}\n", plain(&orphan.evidence));
    for (name, value) in &orphan.details {
        text += &format!("#   {}: {}\n", plain(name), plain(value));
    }
    let mut lines = Vec::new();
    for check in &orphan.checks {
        lines.push(format!("check {} \\", join(&[title.clone(), plain(&check.otherwise)])?));
        lines.push(format!("  {} &&", join(&check.command)?));
    }
    lines.push(format!("{} >/dev/null || incomplete=1", join(&orphan.command)?));
    if let Some(caution) = &orphan.caution {
        text += &format!("#   Commented out: {}.\n", plain(caution));
        lines = lines.iter().map(|line| format!("# {}", plain(line))).collect();
    }
    Ok(text + &lines.join("\n") + "\n\n")
}

/// Leaves `--name=value` bare where shlex would quote it for its `=`.
fn join(command: &[String]) -> Result<String> {
    let quote = |word: &String| -> Result<String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:=".contains(c);
        if word.starts_with("--") && word.chars().all(is_plain) {
            return Ok(word.clone());
        }
        Ok(shlex::try_quote(word)?.into_owned())
    };
    Ok(command.iter().map(quote).collect::<Result<Vec<_>>>()?.join(" "))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use cloud_api::OrphanCheck;

    use super::*;

    /// The exit status, the standard error, and the files that the script made.
    fn run(orphans: &[Orphan]) -> (Option<i32>, String, Vec<String>) {
        let folder = tempfile::tempdir().unwrap();
        let mut shell = Command::new("sh");
        let output = shell.current_dir(&folder).args(["-c", &render(orphans).unwrap()]).output();
        let output = output.unwrap();
        let files = folder.path().read_dir().unwrap();
        let files = files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
        (output.status.code(), String::from_utf8(output.stderr).unwrap(), files)
    }

    #[test]
    fn text_from_the_cloud_cannot_become_a_command() {
        let text = "x'; touch pwned #\ntouch pwned $(touch pwned) `touch pwned` \"%s\\";
        let orphan = Orphan::new(text, text, text, &["touch", text]);
        let refusal = OrphanCheck::new(&["echo", text], text);
        let commented = orphan.clone().with_data(None, None, Some((text, text))).with_caution(text);

        assert_eq!(run(std::slice::from_ref(&orphan)), (Some(0), String::new(), vec![text.into()]));
        assert_eq!(run(&[orphan.only_if([refusal.clone()])]).2, [""; 0]);
        assert_eq!(run(&[commented.only_if([refusal])]), (Some(0), String::new(), vec![]));
    }

    #[test]
    fn a_command_runs_only_if_each_check_prints_true_and_a_skip_stops_no_other() {
        let orphan = |name, checks: &[&[&str]]| {
            let checks = checks.iter().map(|check| OrphanCheck::new(check, "it is in use"));
            Orphan::new("file", name, "", &["touch", name]).only_if(checks)
        };

        let (status, log, files) = run(&[
            orphan("used", &[&["echo", "true"], &["echo", "false"]]),
            orphan("unknown", &[&["false"]]),
            orphan("unused", &[&["echo", "true"]]),
        ]);

        assert_eq!((status, files), (Some(1), vec!["unused".into()]));
        let skipped =
            "Skipped file used: it is in use\nSkipped file unknown: it could not be checked\n";
        assert_eq!(log, skipped);
    }
}
