//! The provider's view of the cluster. It is copied only if it changes while a reader holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloud_api::{Cluster, Endpoint, Live, Service, Uid};
use parking_lot::Mutex;

use super::backends::{self, Nodes};

#[derive(Default)]
pub(super) struct Snapshot {
    cluster: Arc<Mutex<Arc<Cluster>>>,
}

impl Snapshot {
    pub fn put(&self, service: Arc<Service>) {
        let mut cluster = self.cluster.lock();
        if cluster.services.get(&service.uid) != Some(&service) {
            Arc::make_mut(&mut cluster).services.insert(service.uid.clone(), service);
        }
    }

    pub fn remove(&self, uid: &Uid) {
        Arc::make_mut(&mut self.cluster.lock()).services.remove(uid);
        self.set_endpoints(uid, None);
    }

    pub fn endpoints(&self, uid: &Uid) -> Option<Arc<[Endpoint]>> {
        self.cluster.lock().endpoints.get(uid).cloned()
    }

    pub fn set_endpoints(&self, uid: &Uid, endpoints: Option<Arc<[Endpoint]>>) {
        let mut cluster = self.cluster.lock();
        let all = &mut Arc::make_mut(&mut cluster).endpoints;
        match endpoints {
            Some(endpoints) => all.insert(uid.clone(), endpoints),
            None => all.remove(uid),
        };
    }

    pub fn set_nodes(&self, nodes: &Nodes, last_serving: BTreeMap<Uid, BTreeSet<String>>) {
        backends::set_nodes(Arc::make_mut(&mut self.cluster.lock()), nodes, last_serving);
    }

    pub fn live(&self) -> Live {
        let cluster = self.cluster.clone();
        Live::new(move || cluster.lock().clone())
    }
}
