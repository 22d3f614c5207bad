//! The reference pages of the manual, made from the tables that the code itself reads.

use std::sync::Arc;

use clap::ValueEnum;
use cloud_api::{DriverInfo, Metric, ProviderFactory, Reference, Setting};

use crate::cli::go_drivers::{DRIVERS, GoDriver, Handling};
use crate::cli::{self, legacy};
use crate::metrics;

#[derive(Clone, Copy, Debug, ValueEnum)]
pub(crate) enum Page {
    Flags,
    Config,
    Annotations,
    Metrics,
    Storage,
}

const OWN_ANNOTATIONS: [Setting; 2] = [
    Setting::new(
        "service.beta.kubernetes.io/load-balancer-source-ranges",
        "CIDR ranges, with commas",
        "",
        "The sources to admit, where `spec.loadBalancerSourceRanges` is empty",
    ),
    Setting::new(
        "cloud-controller/paused",
        "`true` or `false`",
        "false",
        "Stops all writes for the Service, its deletion included. Any value but a false one pauses",
    ),
];

pub(crate) fn render(page: Page, providers: &[Arc<dyn ProviderFactory>]) -> String {
    let each = |table: &dyn Fn(Reference) -> String| -> String {
        let section = |p: &Arc<dyn ProviderFactory>| {
            format!("\n## `{}`\n\n{}", p.name(), table(p.reference()))
        };
        providers.iter().map(section).collect()
    };
    let common = |table: String| format!("\n## Every cloud\n\n{table}");
    let (title, body) = match page {
        Page::Flags => ("Flags", flags()),
        Page::Config => ("Cloud config", each(&|reference| settings("Key", &reference.config))),
        Page::Annotations => (
            "Service annotations",
            common(settings("Annotation", &OWN_ANNOTATIONS))
                + &each(&|reference| settings("Annotation", &reference.annotations)),
        ),
        Page::Storage => ("Storage parameters", storage(providers)),
        Page::Metrics => (
            "Metrics",
            common(metric_table(metrics::ALL))
                + &each(&|reference| metric_table(&reference.metrics))
                + &driver_metrics(providers),
        ),
    };
    format!("# {title}\n\n<!-- Made by `make reference` from the tables in the code. -->\n{body}")
}

fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let cell = |text: &String| text.replace('|', "\\|").replace('\n', " ");
    let line = |row: [String; N]| format!("| {} |\n", row.each_ref().map(cell).join(" | "));
    let rows: String = rows.into_iter().map(line).collect();
    format!("| {} |\n|{}\n{rows}", head.join(" | "), "---|".repeat(N))
}

fn code(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("`{text}`") }
}

fn settings(kind: &str, settings: &[Setting]) -> String {
    let row = |s: &Setting| [code(s.name), s.values.into(), s.default.into(), s.meaning.into()];
    table([kind, "Values", "Default", "Meaning"], settings.iter().map(row))
}

fn storage(providers: &[Arc<dyn ProviderFactory>]) -> String {
    let mut page =
        "\nKeys match in any case, and a final `*` stands for any ending. A key that is not \
                    listed, or not supported, is refused by name.\n"
            .to_owned();
    for info in providers.iter().flat_map(|provider| provider.storage_drivers()).map(|d| d.info()) {
        page += &format!("\n## `{}`\n", info.name);
        for (class, table) in [
            ("StorageClass", info.parameters),
            ("VolumeAttributesClass", info.attributes),
            ("VolumeSnapshotClass", info.snapshot_parameters),
            ("`--driver-option`", info.options),
        ] {
            if !table.is_empty() {
                page += &format!("\n{}", settings(class, &table));
            }
        }
    }
    page
}

fn driver_metrics(providers: &[Arc<dyn ProviderFactory>]) -> String {
    let drivers = providers.iter().flat_map(|provider| provider.storage_drivers());
    let section = |mut info: DriverInfo| {
        info.metrics.extend(info.call_metrics.into_iter().flatten());
        format!("\n## `{}`\n\n{}", info.name, metric_table(&info.metrics))
    };
    drivers.map(|driver| section(driver.info())).collect()
}

/// What becomes of each flag of one Go CSI driver.
fn go_driver(driver: &GoDriver) -> String {
    let mut rows = Vec::<[String; 2]>::new();
    for (name, _, handling) in driver.flags() {
        let handling = match handling {
            Handling::Same | Handling::Renamed(_) | Handling::Option | Handling::Start => {
                "As in Go".into()
            }
            Handling::Ignored(reason) => format!("Ignored: {reason}"),
            Handling::Refused("", reason) => format!("Refused: {reason}"),
            Handling::Refused(accepted, reason) => format!("Refused unless `{accepted}`: {reason}"),
        };
        match rows.iter_mut().find(|[_, other]| *other == handling) {
            Some([names, _]) => *names += &format!(", `--{name}`"),
            None => rows.push([format!("`--{name}`"), handling]),
        }
    }
    format!("\n## As `{}`\n\n{}", driver.program, table(["Flags", "Handling"], rows))
}

fn metric_table(metrics: &[Metric]) -> String {
    let row = |m: &Metric| {
        [code(m.name), format!("{:?}", m.kind).to_lowercase(), m.labels.join(", "), m.help.into()]
    };
    table(["Metric", "Type", "Labels", "Meaning"], metrics.iter().map(row))
}

fn flags() -> String {
    let manager = cli::definition();
    let rows = |command: &clap::Command| -> Vec<[String; 3]> {
        let row = |flag: &clap::Arg| {
            let defaults: Vec<_> =
                flag.get_default_values().iter().map(|v| v.to_string_lossy()).collect();
            let name = format!("--{}", flag.get_long()?);
            Some([code(&name), code(&defaults.join(",")), flag.get_help()?.to_string()])
        };
        command.get_arguments().filter(|flag| !flag.is_hide_set()).filter_map(row).collect()
    };
    let head = ["Flag", "Default", "Meaning"];
    let shared = rows(&manager);
    let mut page = format!(
        "\nFlags are written as for Go programs: `--name=value` or `--name value`, and a boolean bare \
         or as `--name=false`. A repeated flag keeps its last value, and lists add up. Durations look \
         like `300ms`, `1.5h` or `2h45m`.\n\n## The controller manager\n\n{}",
        table(head, shared.clone())
    );
    for command in manager.get_subcommands().filter(|command| !command.is_hide_set()) {
        let own: Vec<_> = rows(command).into_iter().filter(|row| !shared.contains(row)).collect();
        if !own.is_empty() {
            let name = command.get_name();
            page += &format!(
                "\n## `{name}`\n\nIn addition to the flags above that apply:\n\n{}",
                table(head, own)
            );
        }
    }
    let row = |group: &legacy::Group| {
        let names: Vec<_> = group.names().map(|name| code(&format!("--{name}"))).collect();
        let handling = if group.refused { "Refused" } else { "Ignored" };
        [names.join(", "), handling.into(), group.reason.into()]
    };
    page + "\n## Go's other flags\n\nAn ignored flag is logged once. A refused one stops the \
            program unless it is empty or false.\n\n"
        + &table(["Flags", "Handling", "Why"], legacy::GROUPS.iter().map(row))
        + &DRIVERS.iter().map(go_driver).collect::<String>()
}
