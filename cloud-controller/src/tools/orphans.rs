//! `orphans`: what the cluster owns and no longer uses, as a script that it does not run.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cloud_api::{ErrorKind, Inspector, Lookup, Orphan, OrphanCheck, ProviderFactory, Purpose};
use serde_json::{Value, json};

use super::output::print;
use super::{Reader, script};
use crate::cli::ToolFlags;
use crate::controllers::node;
use crate::logging;

/// Long enough for the watches to show the Service of any resource that the first search found.
const BETWEEN_SEARCHES: Duration = Duration::from_secs(3);
const MISMATCH: &str = "the kubeconfig seems to be for another cluster than the cloud config";

pub(crate) async fn run(flags: &ToolFlags, factory: &dyn ProviderFactory) -> Result<()> {
    logging::start(&flags.manager.log);
    if flags.namespace.is_some() {
        tracing::warn!("--namespace is ignored: an orphan belongs to no namespace");
    }
    if flags.skips_routes {
        tracing::warn!(
            "routes are not searched: pass --cluster-cidr if the cloud routes pod CIDRs"
        );
    }
    let reader = Reader::for_tool(flags, factory).await?;
    let inspector =
        reader.provider.inspector().context("this provider cannot search for orphans")?;
    ensure_same_cluster(&reader).await?;
    tracing::info!("searching the cloud");
    let mut orphans = search(&reader, &*inspector).await?;
    if !orphans.is_empty() {
        tracing::info!("searching again, to leave out resources that are being created");
        tokio::time::sleep(BETWEEN_SEARCHES).await;
        let first = std::mem::replace(&mut orphans, search(&reader, &*inspector).await?);
        orphans.retain(|it| first.iter().any(|old| old.kind == it.kind && old.name == it.name));
    }
    let entries: Vec<_> = orphans.iter().map(to_json).collect();
    print(flags.output, &json!({"orphans": entries}), &script::render(&orphans)?);
    Ok(())
}

/// With another cluster's kubeconfig, every resource would look like an orphan.
async fn ensure_same_cluster(reader: &Reader<'_>) -> Result<()> {
    let Some(instances) = reader.provider.instances() else { return Ok(()) };
    let answers = node::look_up(&*instances, reader.nodes.list(), Purpose::Liveness).await;
    let found = answers.iter().any(|(_, answer)| matches!(answer, Ok(Lookup::Found(_))));
    let error = answers.iter().find_map(|(_, answer)| answer.as_ref().err());
    match error {
        Some(error) if !found && error.kind() == ErrorKind::Denied => Err(error.clone().into()),
        _ => {
            let cause = error.map(|error| format!(" ({error})")).unwrap_or_default();
            ensure!(found, "no Node's instance is found{cause}: {MISMATCH}");
            Ok(())
        }
    }
}

async fn search(reader: &Reader<'_>, inspector: &dyn Inspector) -> Result<Vec<Orphan>> {
    let mut survey = reader.survey();
    survey.all_services = Some(reader.all_services().await?);
    let volumes = reader.volumes().await;
    survey.volumes =
        volumes.inspect_err(|error| tracing::warn!("disks are not searched: {error}")).ok();
    inspector.orphans(&survey).await.map_err(|error| match error.kind() {
        ErrorKind::Invalid => anyhow!("{error}: {MISMATCH}"),
        _ => error.into(),
    })
}

fn to_json(orphan: &Orphan) -> Value {
    let check = |it: &OrphanCheck| json!({"command": it.command, "otherwise": it.otherwise});
    let checks: Vec<_> = orphan.checks.iter().map(check).collect();
    json!({
        "kind": orphan.kind, "name": orphan.name, "evidence": orphan.evidence,
        "command": orphan.command, "checks": checks, "caution": orphan.caution,
        "details": orphan.details,
    })
}
