//! What the tests of the file driver have in common.

use std::sync::Arc;

use cloud_api::{
    Disk, DiskHost, DiskRequest, Disks, DriverOptions, Result, Secrets, Share, Size, Source, Volume,
};
use cloud_conformance::disks::values;
use cloud_mocks::azure::{Entry, EntryKind, resource_id};
use serde_json::{Value, json};

use crate::Rig;

pub type Pairs<'a> = &'a [(&'a str, &'a str)];

pub async fn controller(rig: &Rig) -> Arc<dyn Disks> {
    rig.driver("file").disks(&rig.setup, &DriverOptions::default()).await.unwrap()
}

pub async fn node(rig: &Rig) -> Arc<dyn DiskHost> {
    rig.driver("file").host(&rig.setup, &DriverOptions::default()).await.unwrap()
}

/// Creates a storage account that somebody else owns: a standard one, with `overlay` applied.
pub fn plant(rig: &Rig, name: &str, overlay: Value) {
    let mut account = json!({ "kind": "StorageV2", "sku": { "name": "Standard_LRS" } });
    account.as_object_mut().unwrap().extend(overlay.as_object().unwrap().clone());
    rig.cloud.put(&account_id(name), account);
}

pub fn account_id(name: &str) -> String {
    resource_id(&format!("Microsoft.Storage/storageAccounts/{name}"))
}

/// A claim of 5 GiB.
pub fn claim(name: &str, class: Pairs) -> DiskRequest {
    let mut request = DiskRequest::new(name);
    request.size = Size::at_least(5);
    request.parameters = values(class);
    request.shared = true;
    request
}

/// The account and the share in an id.
pub fn place(id: &str) -> (&str, &str) {
    let parts: Vec<_> = id.split('#').collect();
    (parts[1], parts[2])
}

pub fn stored_share(rig: &Rig, id: &str) -> Value {
    let (account, share) = place(id);
    rig.cloud.get(&format!("{}/fileServices/default/shares/{share}", account_id(account)))
}

pub fn write_file(rig: &Rig, id: &str, path: &str, content: &str) {
    let (account, share) = place(id);
    rig.cloud.write_entry(account, share, path, Entry::new(EntryKind::Regular, content));
}

pub fn entries(rig: &Rig, id: &str) -> std::collections::BTreeMap<String, Entry> {
    let (account, share) = place(id);
    rig.cloud.entries(account, share).expect("the share exists")
}

pub fn secret(account: &str, key: &str) -> Secrets {
    Secrets::new(values(&[("azurestorageaccountname", account), ("azurestorageaccountkey", key)]))
}

pub fn volume_of(disk: &Disk) -> Volume {
    let mut volume = Volume::new(&disk.id);
    volume.context = disk.context.clone();
    volume
}

pub async fn locate(host: &dyn DiskHost, volume: &Volume) -> Result<Share> {
    match host.locate(volume).await? {
        Some(Source::Share(share)) => Ok(share),
        other => panic!("no share: {other:?}"),
    }
}
