//! `doctor`: whether the controller would work, and what to do where it would not.

use std::process::ExitCode;

use clap::builder::styling::AnsiColor;
use cloud_api::Severity::{Problem, Unchecked, Warning};
use cloud_api::{Finding, Lookup, ProviderFactory, Purpose};
use k8s_openapi::api::storage::v1::StorageClass;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::output::{paint, plain, print};
use super::{Reader, lease, rbac, services};
use crate::cli::{DoctorFlags, ServiceName, given};
use crate::controllers::node;
use crate::kubernetes::explain;
use crate::logging;

pub(crate) async fn run(
    flags: &DoctorFlags,
    factory: &dyn ProviderFactory,
) -> anyhow::Result<ExitCode> {
    logging::start(&flags.tool.manager.log);
    let service = flags.service()?;
    let findings = match Reader::for_tool(&flags.tool, factory).await {
        Ok(reader) => match service {
            Some(ServiceName { namespace, name }) => {
                services::one(&reader, namespace.unwrap_or(&reader.default_namespace), name).await
            }
            None => check_all(&reader, factory, flags).await,
        },
        Err(error) => vec![Finding::new(
            Problem,
            "start-up",
            format!("{error:#}"),
            "correct that first: nothing else could be checked",
        )],
    };
    let mut text = String::new();
    for finding in &findings {
        let (word, colour) = label(finding);
        text += &format!(
            "{} {}: {}\n",
            paint(format!("{word:<9}"), colour),
            plain(&finding.subject),
            plain(&finding.message)
        );
        if !finding.remedy.is_empty() {
            text += &format!("          -> {}\n", plain(&finding.remedy));
        }
    }
    let [problems, warnings, unchecked] = [Problem, Warning, Unchecked]
        .map(|level| findings.iter().filter(|f| f.severity == level).count());
    text += &format!("\nProblems: {problems}. Warnings: {warnings}. Not checked: {unchecked}.\n");
    let entry = |f: &Finding| json!({"severity": label(f).0, "subject": f.subject, "message": f.message, "remedy": f.remedy});
    print(
        flags.tool.output,
        &json!({"findings": findings.iter().map(entry).collect::<Value>()}),
        &text,
    );
    Ok(if problems == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn label(finding: &Finding) -> (&'static str, AnsiColor) {
    match finding.severity {
        Problem => ("problem", AnsiColor::Red),
        Warning => ("warning", AnsiColor::Yellow),
        Unchecked => ("unchecked", AnsiColor::Blue),
        _ => ("ok", AnsiColor::Green),
    }
}

async fn check_all(
    reader: &Reader<'_>,
    factory: &dyn ProviderFactory,
    flags: &DoctorFlags,
) -> Vec<Finding> {
    let mut findings = vec![Finding::ok(
        "start-up",
        "the flags, the cloud config and the kubeconfig are accepted",
    )];
    findings.extend(rbac::check(reader, given(&flags.service_account)).await);
    findings.extend(lease::check(reader).await);
    tracing::info!("reading the cloud");
    if let Some(inspector) = reader.provider.inspector() {
        findings.extend(inspector.diagnose(&reader.survey()).await);
    }
    if flags.tool.skips_routes {
        let remedy = "pass the controller's --cluster-cidr, or its --configure-cloud-routes=false";
        findings.push(Finding::new(Unchecked, "routes", "--cluster-cidr is not given", remedy));
    }
    findings.extend(of_nodes(reader).await);
    for ((kind, name), outcome) in reader.plan_machines().await.0 {
        let subject = format!("{kind} {name}").trim_end().to_owned();
        findings.extend(outcome.errors.iter().map(|error| Finding::failure(&subject, error)));
    }
    findings.extend(services::all(reader).await);
    findings.extend(of_storage_classes(reader, factory).await);
    let message = "only reads were tried, and with the credentials of this command";
    findings.push(Finding::new(
        Unchecked,
        "permissions to write",
        message,
        "compare the controller's role with the one under deploy/",
    ));
    findings
}

async fn of_nodes(reader: &Reader<'_>) -> Vec<Finding> {
    let Some(instances) = reader.provider.instances() else { return Vec::new() };
    let answers = node::look_up(&*instances, reader.nodes.list(), Purpose::Liveness).await;
    let found = answers.iter().filter(|(_, answer)| matches!(answer, Ok(Lookup::Found(_)))).count();
    let summary = format!("{found} of {} have an instance", answers.len());
    let mut findings = vec![if found == 0 && !answers.is_empty() {
        let remedy =
            "check that the credentials, the region and the kubeconfig are for one cluster";
        Finding::new(Problem, "Nodes", summary, remedy)
    } else {
        Finding::ok("Nodes", summary)
    }];
    for (view, _) in answers.iter().filter(|(_, answer)| *answer == Ok(Lookup::Gone)) {
        let remedy = "if the machine exists, correct the Node's name or providerID; otherwise the Node is deleted once it is not Ready";
        findings.push(Finding::new(
            Warning,
            format!("Node {}", view.name()),
            "it has no instance",
            remedy,
        ));
    }
    findings
}

async fn of_storage_classes(reader: &Reader<'_>, factory: &dyn ProviderFactory) -> Vec<Finding> {
    let classes =
        match Api::<StorageClass>::all(reader.client.clone()).list(&Default::default()).await {
            Ok(classes) => classes,
            Err(error) => {
                return vec![Finding::new(
                    Unchecked,
                    "StorageClasses",
                    explain(error),
                    "run this as a user who may list them",
                )];
            }
        };
    let drivers = factory.storage_drivers();
    let finding = |class: StorageClass| {
        let driver = drivers.iter().find(|driver| driver.info().name == class.provisioner)?;
        let subject = format!("StorageClass {}", class.name_any());
        Some(match driver.check(&class.parameters.unwrap_or_default()) {
            Ok(()) => Finding::ok(subject, "its parameters are accepted"),
            Err(error) => Finding::new(
                Warning,
                subject,
                error,
                "change the class before you switch to our CSI driver",
            ),
        })
    };
    classes.into_iter().filter_map(finding).collect()
}
