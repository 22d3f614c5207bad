//! Called by the name of a Go CSI driver, the program takes that driver's command line.

mod flags;

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Error};

pub(crate) use self::flags::{DRIVERS, GoDriver, Handling};
use super::{Command, boolean, go_syntax, help};

const MODE: &str = "mode";

/// How a Go driver starts, beyond what the flags of `csi` say.
#[derive(Debug, Default)]
pub(crate) struct GoStart {
    /// Each ignored flag that was given, with its reason.
    pub ignored: Vec<(&'static str, &'static str)>,
    pub config: Option<ConfigSearch>,
    /// Whether a node plugin starts even if its controller service cannot.
    pub controller_is_optional: bool,
}

/// Azure's drivers read their config from a Secret, or else from a file.
#[derive(Debug)]
pub(crate) struct ConfigSearch {
    /// The namespace and the name.
    pub secret: Option<(String, String)>,
    pub file: String,
    pub may_be_missing: bool,
}

/// The other programs that the manifest of Azure Files runs from the driver's image.
pub(super) fn companion(program: &str) -> Option<Command> {
    let (note, keeps_running) = match program {
        "init.sh" => {
            ("nothing is installed on the host: no proxy, aznfs or Kerberos set-up", false)
        }
        "azfilesrefresh" => ("Kerberos mounts are not supported, so no ticket is refreshed", true),
        _ => return None,
    };
    Some(Command::Companion { note, keeps_running })
}

fn definition(driver: &GoDriver) -> clap::Command {
    let flags = driver.flags().map(|(name, is_boolean, _)| {
        let action = if is_boolean { ArgAction::SetTrue } else { ArgAction::Append };
        Arg::new(name).long(name).action(action).short((name == "v").then_some('v')).hide(true)
    });
    let mode = Arg::new(MODE).value_parser(["controller", "node", "all", "pre-stop-hook"]);
    let command = clap::Command::new(driver.program)
        .version(env!("CARGO_PKG_VERSION"))
        .about("cloud-controller as this CSI driver. It takes the Go driver's flags.")
        .after_help(help::FULL_LIST)
        .args(flags)
        .args((driver.provider == "aws").then_some(mode));
    go_syntax::adopt(command)
}

/// Go's `flag` package takes one dash for two.
fn with_two_dashes(driver: &GoDriver, arg: OsString) -> OsString {
    let Some(flag) = arg.to_str().and_then(|arg| arg.strip_prefix('-')) else { return arg };
    let long = go_syntax::normalise(format!("--{flag}").into());
    let name = long.to_str().and_then(|long| long.get(2..)?.split('=').next());
    let is_known = driver.flags().any(|(known, ..)| Some(known) == name);
    if is_known || matches!(name, Some("version" | "help")) { long } else { arg }
}

/// The values that a flag was given. A boolean is `true` or `false`.
fn values(matches: &ArgMatches, name: &str, is_boolean: bool) -> Vec<String> {
    let raw = matches.get_raw(name).into_iter().flatten().map(|value| value.to_string_lossy());
    raw.map(|text| boolean(&text).filter(|_| is_boolean).map_or(text.into(), |b| b.to_string()))
        .collect()
}

/// Reads the arguments of `driver` as those of the command `csi`.
pub(super) fn parse(driver: &GoDriver, args: Vec<OsString>) -> Result<Command, Error> {
    let args = args.into_iter().map(|arg| with_two_dashes(driver, arg));
    let matches = definition(driver).try_get_matches_from(args)?;
    let mut ours = vec!["cloud-controller".to_owned(), "csi".into()];
    ours.push(format!("--cloud-provider={}", driver.provider));
    ours.push(format!("--driver={}", driver.kind));
    ours.extend(driver.defaults.iter().map(ToString::to_string));
    let mut start = GoStart::default();
    for (name, is_boolean, handling) in driver.flags() {
        let values = values(&matches, name, is_boolean);
        let Some(last) = values.last() else { continue };
        let given = values.iter().filter(|value| !value.is_empty());
        match handling {
            Handling::Same => ours.extend(given.map(|value| format!("--{name}={value}"))),
            Handling::Renamed(new) => ours.extend(given.map(|value| format!("--{new}={value}"))),
            Handling::Option if !last.is_empty() => {
                ours.push(format!("--driver-option={name}={last}"))
            }
            Handling::Ignored(reason) => start.ignored.push((name, reason)),
            Handling::Refused(accepted, reason) if !last.is_empty() && last != accepted => {
                let message = format!("--{name}={last} is not supported: {reason}\n");
                return Err(Error::raw(ErrorKind::InvalidValue, message));
            }
            Handling::Option | Handling::Refused(..) | Handling::Start => {}
        }
    }

    let text = |name: &str| values(&matches, name, false).pop();
    let endpoint = text("endpoint").unwrap_or_else(|| "unix://tmp/csi.sock".into());
    // In Go the path is absolute, however many slashes it has.
    let path = endpoint.strip_prefix("unix:").map(|path| path.trim_start_matches('/'));
    ours.push(format!(
        "--endpoint={}",
        path.map_or(endpoint.clone(), |it| format!("unix:///{it}"))
    ));
    if driver.provider == "aws" {
        let mode = text(MODE).map(|mode| format!("--mode={}", mode.trim_end_matches("-hook")));
        ours.extend(mode);
    } else {
        start_on_azure(driver, &matches, &mut ours, &mut start);
    }

    let mut command = super::parse_own(ours.into_iter().map(Into::into).collect())?;
    if let Command::Csi(flags) = &mut command {
        flags.go = start;
    }
    Ok(command)
}

/// These drivers have no modes: a process that is told its Node is a node plugin too.
fn start_on_azure(
    driver: &GoDriver,
    matches: &ArgMatches,
    ours: &mut Vec<String>,
    start: &mut GoStart,
) {
    let text = |name, default: &str| values(matches, name, false).pop().unwrap_or(default.into());
    let is_on =
        |name, default| values(matches, name, true).pop().map_or(default, |it| it == "true");
    let variable = |name| std::env::var(name).ok().filter(|value| !value.trim().is_empty());
    let node = text("nodeid", "");
    if driver.kind == "disk" && is_on("pre-stop-hook", false) {
        ours.push("--mode=pre-stop".into());
        ours.extend(variable("KUBE_NODE_NAME").map(|name| format!("--node-name={name}")));
    } else if node.is_empty() {
        ours.push("--mode=controller".into());
    } else {
        ours.extend([format!("--node-id={node}"), format!("--node-name={node}")]);
        start.controller_is_optional = true;
    }
    let namespace = text("cloud-config-secret-namespace", "kube-system");
    let name = text("cloud-config-secret-name", "azure-cloud-provider");
    start.config = Some(ConfigSearch {
        secret: (!namespace.is_empty() && !name.is_empty()).then_some((namespace, name)),
        file: variable("AZURE_CREDENTIAL_FILE").unwrap_or("/etc/kubernetes/azure.json".into()),
        may_be_missing: is_on("allow-empty-cloud-config", true),
    });
}

#[cfg(test)]
mod tests {
    use crate::cli::{Command, CsiFlags, CsiMode, parse};

    fn csi(line: &str) -> Result<CsiFlags, String> {
        match parse(line.split(' ').map(Into::into)).map_err(|error| error.to_string())? {
            Command::Csi(flags) => Ok(*flags),
            other => Err(format!("{other:?}")),
        }
    }

    #[cfg(all(feature = "aws", feature = "azure"))]
    #[test]
    fn each_flag_that_is_handed_to_a_driver_is_one_of_its_options() {
        use cloud_api::ProviderFactory;
        for go in super::DRIVERS {
            let drivers = match go.provider {
                "aws" => cloud_controller_aws::Aws::default().storage_drivers(),
                _ => cloud_controller_azure::Azure::default().storage_drivers(),
            };
            let mut infos = drivers.iter().map(|driver| driver.info());
            let options = infos.find(|info| info.kind == go.kind).unwrap().options;
            let handed =
                go.flags().filter(|(.., handling)| matches!(handling, super::Handling::Option));
            let mut names: Vec<_> = handed.map(|(name, ..)| name).collect();
            names.retain(|name| options.iter().all(|option| option.name != *name));
            assert_eq!(names, [""; 0], "{}", go.program);
        }
    }

    #[test]
    fn the_ebs_driver_takes_its_mode_first_and_its_tags_under_both_names() {
        let flags = csi("/bin/aws-ebs-csi-driver controller --endpoint=unix:/csi/csi.sock \
            --extra-tags=a=b,c=d --extra-volume-tags e=f --batching --logtostderr -v=2");
        let flags = flags.unwrap();
        assert_eq!((flags.mode, flags.log.v), (CsiMode::Controller, 2));
        assert_eq!(flags.endpoint, "unix:///csi/csi.sock");
        assert_eq!(flags.extra_tags, ["a=b", "c=d", "e=f"]);
        let ignored: Vec<_> = flags.go.ignored.iter().map(|(name, _)| *name).collect();
        assert_eq!(ignored, ["logtostderr", "batching"]);
        assert_eq!(csi("aws-ebs-csi-driver").unwrap().mode, CsiMode::All);
        assert_eq!(csi("aws-ebs-csi-driver pre-stop-hook").unwrap().mode, CsiMode::PreStop);
    }

    #[test]
    fn an_azure_driver_takes_one_dash_or_two_and_is_a_node_plugin_if_it_has_a_node() {
        let flags = csi("/azurediskplugin -nodeid node-1 -v 5 --volume-attach-limit -1 \
            -support-zone=0 --vm-type= --cloud-config-secret-name= -log_dir /x");
        let flags = flags.unwrap();
        assert_eq!((flags.mode, flags.node_id.as_deref()), (CsiMode::All, Some("node-1")));
        assert_eq!(flags.driver_option, ["support-zone=false"]);
        assert_eq!(flags.endpoint, "unix:///tmp/csi.sock");
        assert!(!flags.enable_list_snapshots && flags.go.config.unwrap().secret.is_none());
        assert_eq!(csi("azurefileplugin").unwrap().mode, CsiMode::Controller);
        assert_eq!(csi("azurediskplugin --pre-stop-hook=true").unwrap().mode, CsiMode::PreStop);
    }

    #[test]
    fn a_flag_that_asks_for_what_we_lack_is_refused_by_name() {
        assert!(csi("azurediskplugin --enable-otel-tracing=false").is_ok());
        for (line, words) in [
            (
                "azurediskplugin --enable-otel-tracing",
                "--enable-otel-tracing=true is not supported",
            ),
            ("azurefileplugin --inline-volume-secret-authz=enforce", "-authz=enforce is not"),
            ("aws-ebs-csi-driver metadata-labeler", "metadata-labeler"),
            ("azurefileplugin --no-such-flag", "--no-such-flag"),
        ] {
            let error = csi(line).unwrap_err();
            assert!(error.contains(words), "{error}");
        }
    }
}
