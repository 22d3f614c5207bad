//! The figures of every run, kept in a file, and their medians.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::OnceLock;

use serde_json::{Value, json};

/// One line of JSON for each figure. Several processes may add to it at once.
static FILE: OnceLock<PathBuf> = OnceLock::new();

pub fn keep_in(path: PathBuf) {
    File::options().create(true).append(true).open(&path).unwrap();
    FILE.set(path).unwrap();
}

/// A row of the report, such as Go's in the table of one piece of work.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub table: &'a str,
    pub name: &'a str,
}

impl Row<'_> {
    pub fn record(self, column: &str, value: f64) {
        let line = json!({"table": self.table, "row": self.name, "column": column, "value": value});
        eprintln!("{line}");
        let mut file = File::options().append(true).open(FILE.get().unwrap()).unwrap();
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}

/// Prints each table as Markdown. A cell is the median, and then the range.
pub fn report() {
    let text = fs::read_to_string(FILE.get().unwrap()).unwrap();
    let all: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let all: Vec<_> = all.iter().collect();
    for (title, table) in grouped(&all, "table") {
        let columns = grouped(&table, "column");
        let names: Vec<_> = columns.iter().map(|(name, _)| *name).collect();
        println!("\n{title}\n\n| | Runs | {} |", names.join(" | "));
        println!("|---|--:|{}", "--:|".repeat(names.len()));
        for (row, _) in grouped(&table, "row") {
            let in_row = |(_, column): &(&str, Vec<&Value>)| -> Vec<f64> {
                let lines = column.iter().filter(|line| line["row"] == row);
                lines.map(|line| line["value"].as_f64().unwrap()).collect()
            };
            let cells: Vec<_> = columns.iter().map(in_row).collect();
            let runs = cells.iter().map(Vec::len).max().unwrap_or(0);
            let cells: Vec<_> = cells.into_iter().map(summary).collect();
            println!("| {row} | {runs} | {} |", cells.join(" | "));
        }
    }
}

/// The lines by their value of `key`, in the order in which the values first appear.
fn grouped<'a>(lines: &[&'a Value], key: &str) -> Vec<(&'a str, Vec<&'a Value>)> {
    let mut groups: Vec<(&str, Vec<&Value>)> = Vec::new();
    for &line in lines {
        let value = line[key].as_str().unwrap();
        match groups.iter_mut().find(|(name, _)| *name == value) {
            Some((_, group)) => group.push(line),
            None => groups.push((value, vec![line])),
        }
    }
    groups
}

pub fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2])
}

fn summary(mut values: Vec<f64>) -> String {
    if values.is_empty() {
        return String::new();
    }
    let median = median(&mut values);
    let is_whole = values.iter().all(|value| value.fract() == 0.0);
    let decimals = match median {
        _ if is_whole => 0,
        100.0.. => 0,
        1.0.. => 1,
        _ => 2,
    };
    let [median, least, most] =
        [median, values[0], values[values.len() - 1]].map(|value| format!("{value:.decimals$}"));
    if least == most { median } else { format!("{median} ({least}–{most})") }
}
