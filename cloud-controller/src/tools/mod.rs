//! The operator's commands. They read the cloud and the cluster, and can write to neither.

pub(crate) mod doctor;
mod lease;
mod manifests;
pub(crate) mod names;
pub(crate) mod orphans;
pub(crate) mod output;
mod path;
pub(crate) mod plan;
mod rbac;
mod script;
mod services;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cloud_api::{
    CloudProvider, Cluster, Fence, OtherController, ProviderFactory, Survey, Uid, Want,
};
use cloud_controller_core::services::backends::{self, Backends, Nodes};
use cloud_controller_core::services::drain::Drain;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeSpec, Service};
use kube::Api;

use crate::cli::{ManagerFlags, ToolFlags, given};
use crate::cloud_config::{self, Source};
use crate::kubernetes::{
    Cache, Connector, EndpointCache, NamespaceLabels, NodeView, ServiceView, explain,
    watch_services,
};
use crate::manager::Options;
use crate::metrics::Registry;

const LIST_DEADLINE: Duration = Duration::from_secs(120);

/// Read-only access to a cloud and a cluster: a closed fence blocks every write.
pub(crate) struct Reader<'a> {
    flags: &'a ManagerFlags,
    options: Options,
    provider: Arc<dyn CloudProvider>,
    /// Not fenced: access reviews are sent as writes, though they store nothing.
    reviews: kube::Client,
    client: kube::Client,
    nodes: Cache<NodeView>,
    services: Arc<Cache<ServiceView>>,
    endpoints: EndpointCache,
    namespaces: NamespaceLabels,
    /// The namespace of the kubeconfig's context.
    default_namespace: String,
    /// `--namespace`: the only one whose Services are planned and checked.
    only_namespace: Option<&'a str>,
}

impl<'a> Reader<'a> {
    pub async fn for_tool(flags: &'a ToolFlags, factory: &dyn ProviderFactory) -> Result<Self> {
        Self::open(&flags.manager, Some(flags), factory).await
    }

    /// `tool` is `None` for the controller's `--dry-run`, which connects as the controller does.
    async fn open(
        flags: &'a ManagerFlags,
        tool: Option<&'a ToolFlags>,
        factory: &dyn ProviderFactory,
    ) -> Result<Self> {
        let options = Options::new(flags, factory)?;
        let closed = Fence::new(|| false);
        let connect = async || {
            let metrics = Arc::new(Registry::new(&[])?);
            match tool {
                Some(tool) => Connector::for_tool(&flags.kube, given(&tool.context), metrics).await,
                None => Connector::new(&flags.kube, metrics).await,
            }
        };
        let mut setup = cloud_config::setup(&flags.cloud);
        setup.config = Source::new(&flags.cloud, factory.name(), connect).await?.read().await?;
        setup.fence = closed.clone();
        setup.interactive = tool.is_some();
        setup.profile = tool.and_then(|tool| given(&tool.profile)).map(str::to_owned);
        let provider = factory.connect(&setup).await?;
        let connector = connect().await?;
        let client = connector.fenced(closed).client();

        tracing::info!("listing Nodes and Services");
        // The caches would retry a denied request for ever, and the user should see it at once.
        let one = kube::api::ListParams::default().limit(1);
        Api::<Node>::all(client.clone()).list_metadata(&one).await.map_err(explain)?;
        Api::<Service>::all(client.clone()).list_metadata(&one).await.map_err(explain)?;
        let caches = async {
            let balancers = provider.load_balancers();
            let other = balancers.as_ref().and_then(|it| it.other_controller());
            let (nodes, (services, _)) = tokio::join!(
                Cache::start(client.clone(), None),
                watch_services(client.clone(), other)
            );
            let services = Arc::new(services);
            let (endpoints, _) =
                EndpointCache::start(client.clone(), services.clone(), balancers).await;
            (nodes, services, endpoints)
        };
        let (nodes, services, endpoints) = tokio::time::timeout(LIST_DEADLINE, caches)
            .await
            .context("listing Nodes and Services")?;
        let namespaces =
            NamespaceLabels::list(client.clone(), provider.load_balancers().as_deref()).await;
        let reviews = connector.client();
        Ok(Self {
            flags,
            options,
            provider,
            reviews,
            client,
            nodes,
            services,
            endpoints,
            namespaces,
            default_namespace: connector.namespace().to_owned(),
            only_namespace: tool.and_then(|tool| tool.namespace.as_deref()),
        })
    }

    /// The Services that concern us, within `--namespace`.
    fn selected_services(&self) -> Vec<Arc<ServiceView>> {
        let mut views = self.services.list();
        views.retain(|view| self.only_namespace.is_none_or(|only| view.service.namespace == only));
        views
    }

    fn other_controller(&self) -> Option<OtherController> {
        self.provider.load_balancers()?.other_controller()
    }

    fn node_states(&self) -> Nodes {
        let state = |view: Arc<NodeView>| {
            (view.name().to_owned(), view.state(self.flags.drain_cordoned_nodes))
        };
        self.nodes.list().into_iter().map(state).collect()
    }

    /// Draining Nodes stay members, or leave, as they would under a controller that has just started.
    fn cluster(&self) -> Cluster {
        let services = self.services.list().into_iter().map(|view| self.namespaces.label(view));
        let mut cluster = Cluster::new(services.map(|view| view.service.clone()), []);
        let nodes = self.node_states();
        let mut last_serving = BTreeMap::new();
        let has_mark = nodes.values().any(|state| state.mark.is_some());
        if let Some(balancers) = self.provider.load_balancers().filter(|_| has_mark) {
            for (uid, service) in cluster.services.iter().filter(|(_, it)| it.want == Want::Present)
            {
                let endpoints = self.endpoints.get(uid);
                let backends = Backends::new(service, &nodes, &*balancers, endpoints.as_deref());
                let mut drain = Drain::resume(service, &nodes);
                drain.decide(&backends, true);
                last_serving.insert(uid.clone(), drain.kept);
            }
        }
        let all = |uid: &Uid| Some((uid.clone(), self.endpoints.get(uid)?.all.clone()?));
        cluster.endpoints = cluster.services.keys().filter_map(all).collect();
        backends::set_nodes(&mut cluster, &nodes, last_serving);
        cluster
    }

    fn survey(&self) -> Survey {
        let mut survey = Survey::new(self.cluster());
        survey
            .cluster_cidrs
            .extend(self.options.routes.iter().flat_map(|routes| &routes.cluster_cidrs));
        survey
    }

    /// The names of the Services of every type and class.
    async fn all_services(&self) -> cloud_api::Result<BTreeSet<String>> {
        let api = Api::<Service>::all(self.client.clone());
        let all = api.list_metadata(&Default::default()).await.map_err(explain)?.into_iter();
        Ok(all
            .filter_map(|it| Some(format!("{}/{}", it.metadata.namespace?, it.metadata.name?)))
            .collect())
    }

    /// The ids of all PersistentVolumes, those of the in-tree plugins included.
    async fn volumes(&self) -> cloud_api::Result<BTreeSet<String>> {
        let all = Api::<PersistentVolume>::all(self.client.clone())
            .list(&Default::default())
            .await
            .map_err(explain)?;
        let id = |spec: PersistentVolumeSpec| {
            let ebs = spec
                .aws_elastic_block_store
                .and_then(|ebs| ebs.volume_id.rsplit('/').next().map(Into::into));
            spec.csi
                .map(|csi| csi.volume_handle)
                .or(spec.azure_disk.map(|disk| disk.disk_uri))
                .or(ebs)
        };
        Ok(all.into_iter().filter_map(|volume| Some(id(volume.spec?)?.to_lowercase())).collect())
    }
}
