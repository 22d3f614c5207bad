//! `orphans`: what the cluster owns and no longer uses, as a script that it does not run.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::styling::AnsiColor;
use cloud_api::{Lookup, Orphan, ProviderFactory, Purpose};
use serde_json::json;

use super::Reader;
use super::output::{paint, plain, print};
use crate::cli::ToolFlags;
use crate::controllers::node;
use crate::logging;

/// Long enough for the watches to show the Service of whatever the first look saw.
const BETWEEN_LOOKS: Duration = Duration::from_secs(3);
const MISMATCH: &str = "the kubeconfig seems to be for another cluster than the cloud config";

pub(crate) async fn run(flags: &ToolFlags, factory: &dyn ProviderFactory) -> Result<()> {
    logging::start(&flags.manager.log);
    let reader = Reader::open(&flags.manager, factory).await?;
    let inspector =
        reader.provider.inspector().context("this provider cannot search for orphans")?;
    if let Some(instances) = reader.provider.instances() {
        let answers = node::look_up(&*instances, reader.nodes.list(), Purpose::Liveness).await;
        let failure = answers
            .iter()
            .find_map(|(_, answer)| answer.as_ref().err())
            .map(|error| format!(" ({error})"));
        let found = answers.iter().any(|(_, answer)| matches!(answer, Ok(Lookup::Found(_))));
        ensure!(found, "no Node's instance is found{}: {MISMATCH}", failure.unwrap_or_default());
    }
    let look = async || {
        let mut survey = reader.survey();
        survey.all_services = Some(reader.all_services().await?);
        survey.volumes = reader
            .volumes()
            .await
            .inspect_err(|error| tracing::warn!("disks are not searched: {error}"))
            .ok();
        inspector.orphans(&survey).await.map_err(|error| match error.kind() {
            cloud_api::ErrorKind::Invalid => anyhow::anyhow!("{error}: {MISMATCH}"),
            _ => anyhow::Error::from(error),
        })
    };
    // What is being made during one look has its Service or Node by the next.
    tracing::info!("searching the cloud");
    let mut orphans = look().await?;
    if !orphans.is_empty() {
        tracing::info!("searching again, to spare what is new");
        tokio::time::sleep(BETWEEN_LOOKS).await;
        let first = std::mem::replace(&mut orphans, look().await?);
        orphans.retain(|orphan| {
            first
                .iter()
                .any(|earlier| (&earlier.kind, &earlier.name) == (&orphan.kind, &orphan.name))
        });
    }
    let entry = |o: &Orphan| json!({"kind": o.kind, "name": o.name, "evidence": o.evidence, "command": o.command});
    print(
        flags.output,
        &json!({"orphans": Vec::from_iter(orphans.iter().map(entry))}),
        &script(&orphans)?,
    );
    Ok(())
}

/// All but the commands are comments, so the output can be saved, read and run.
fn script(orphans: &[Orphan]) -> Result<String> {
    let mut script = String::new();
    for orphan in orphans {
        let title =
            paint(plain(format_args!("# {} {}", orphan.kind, orphan.name)), AnsiColor::Yellow);
        let command = shlex::try_join(orphan.command.iter().map(String::as_str))?;
        script += &format!("{title}\n#   {}\n{command}\n\n", plain(&orphan.evidence));
    }
    Ok(script
        + &match orphans.len() {
            0 => "# No orphans.\n".to_owned(),
            count => format!(
                "# Orphans: {count}. Nothing was deleted. Read the commands before you run them.\n"
            ),
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_the_cloud_cannot_become_a_command() {
        let hostile = "x'; touch pwned #\ntouch pwned";
        let script = script(&[Orphan::new("disk", hostile, hostile, &["az", hostile])]).unwrap();
        let commands =
            script.split_inclusive('\n').skip_while(|line| line.contains("# ")).collect::<String>();
        assert_eq!(shlex::split(&commands), Some(vec!["az".into(), hostile.into()]));
    }
}
