//! Storage accounts, and the file shares that use them.

use cloud_api::{DriverOptions, ErrorKind, Secrets, Size, Source, Volume};
use cloud_conformance::disks::{kind, values};
use cloud_controller_azure::{
    AccessTier, AccountKind, AccountRequest, AccountSku, Azure, StorageAccounts,
};
use cloud_mocks::azure::{ACCOUNT_KEY, resource_id};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::Fault;
use serde_json::{Value, json};

use crate::disks::rig;
use crate::share_rig::{claim, plant};
use crate::{InProcess, Rig};

async fn accounts(rig: &Rig) -> StorageAccounts {
    Azure::default()
        .with_transport(InProcess(rig.cloud.wire()))
        .storage_accounts(&rig.setup)
        .await
        .unwrap()
}

fn shape(account: &Value) -> [&Value; 3] {
    [&account["kind"], &account["sku"]["name"], &account["location"]]
}

#[tokio::test]
async fn an_account_is_created_with_its_kind_sku_location_and_tier() {
    let rig = rig().await;
    let (accounts, mut request) = (accounts(&rig).await, AccountRequest::default());
    (request.prefix, request.access_tier) = ("f".into(), Some(AccessTier::Cool));

    let account = accounts.ensure(&request).await.unwrap();

    let stored = rig.cloud.get(&account.id);
    assert_eq!(shape(&stored), ["StorageV2", "Standard_LRS", "westeurope"]);
    assert_eq!(
        ["accessTier", "minimumTlsVersion"].map(|key| &stored["properties"][key]),
        ["Cool", "TLS1_2"]
    );
    assert_eq!(
        (account.name.len(), &stored["tags"]),
        (23, &json!({ "k8s-azure-created-by": "azure" }))
    );
    let key = accounts.key(&account).await.unwrap();
    assert!(key.expose() == ACCOUNT_KEY && !format!("{key:?}").contains(ACCOUNT_KEY));
}

#[tokio::test]
async fn the_fake_refuses_an_account_without_a_kind_as_azure_does() {
    let rig = rig().await;
    rig.cloud.state().tokens.insert("Bearer test".into());
    let id = resource_id("Microsoft.Storage/storageAccounts/nokind");
    let body = json!({ "sku": { "name": "Standard_LRS" }, "location": "westeurope" });
    let request = http::Request::put(format!("https://127.0.0.1{id}?api-version=2023-05-01"))
        .header("authorization", "Bearer test");

    let answer = rig.cloud.wire().call(request.body(body.to_string().into()).unwrap()).await;

    assert_eq!(answer.status(), 400);
    assert!(String::from_utf8_lossy(answer.body()).contains("AccountPropertyIsInvalid"));
}

#[tokio::test]
async fn an_impossible_pair_of_kind_and_sku_is_refused_before_any_call() {
    let rig = rig().await;
    let accounts = accounts(&rig).await;
    rig.cloud.tap().forget();
    for pair in [
        (AccountKind::FileStorage, AccountSku::StandardLrs),
        (AccountKind::StorageV2, AccountSku::PremiumZrs),
        (AccountKind::Storage, AccountSku::StandardZrs),
    ] {
        let mut request = AccountRequest::default();
        (request.kind, request.sku) = pair;
        assert_eq!(kind(accounts.ensure(&request).await), ErrorKind::Invalid);
    }
    assert_eq!(rig.cloud.tap().calls(), []);
}

#[tokio::test]
async fn an_account_is_reused_only_if_kind_sku_and_location_all_match() {
    let rig = rig().await;
    plant(&rig, "aotherkind", json!({ "kind": "Storage" }));
    plant(&rig, "aothersku", json!({ "sku": { "name": "Standard_GRS" } }));
    plant(&rig, "aotherplace", json!({ "location": "eastus" }));
    plant(&rig, "askipped", json!({ "tags": { "skip-matching": "" } }));
    plant(&rig, "aclosed", json!({ "properties": { "networkAcls": { "defaultAction": "Deny" } } }));
    plant(&rig, "right", json!({ "kind": "storagev2", "location": "West Europe" }));
    let (accounts, mut request) = (accounts(&rig).await, AccountRequest::default());

    assert_eq!(accounts.ensure(&request).await.unwrap().name, "right");

    request.name = Some("aotherkind".into());
    assert_eq!(kind(accounts.ensure(&request).await), ErrorKind::AlreadyExists);
    request.name = Some("missing".into());
    assert_eq!(kind(accounts.ensure(&request).await), ErrorKind::NotFound);
    assert_eq!(rig.cloud.tap().writes(), []);
    (request.name, request.match_tags, request.tags) = (None, true, values(&[("team", "a")]));
    assert_ne!(accounts.ensure(&request).await.unwrap().name, "right");
}

#[tokio::test]
async fn concurrent_and_retried_requests_make_one_account() {
    let rig = rig().await;
    rig.cloud.set_list_lag(std::time::Duration::from_secs(60));
    rig.cloud.tap().fail("PUT storageAccounts", 1, Fault::LoseReply);
    let (processes, request) =
        ([accounts(&rig).await, accounts(&rig).await], AccountRequest::default());

    let found = futures::future::try_join_all((0..10).map(|n| processes[n % 2].ensure(&request)))
        .await
        .unwrap();

    assert!(found.iter().all(|account| *account == found[0]));
    assert_eq!(rig.cloud.accounts().len(), 1);
}

#[tokio::test]
async fn a_share_is_made_in_an_account_of_the_kind_that_its_sku_needs_then_grown_and_deleted() {
    let rig = rig().await;
    let shares = rig.driver("file").disks(&rig.setup, &DriverOptions::default()).await.unwrap();
    for (sku, account_kind, gib) in
        [("standard_lrs", "StorageV2", 5), ("Premium_LRS", "FileStorage", 100)]
    {
        let request =
            claim("pvc-1", &[("skuName", sku), ("csi.storage.k8s.io/pvc/namespace", "shop")]);

        let disk = shares.create(&request).await.unwrap();

        let account = rig
            .cloud
            .accounts()
            .into_iter()
            .find(|account| account["kind"] == account_kind)
            .unwrap();
        let name = account["name"].as_str().unwrap();
        assert_eq!((&disk.id, disk.gib), (&format!("prod-rg#{name}#pvc-1###shop"), gib));
        let (secret, data) = disk.secret.clone().unwrap();
        assert_eq!(
            (&*secret.namespace, secret.name),
            ("shop", format!("azure-storage-account-{name}-secret"))
        );
        assert_eq!(data.expose()["azurestorageaccountkey"], ACCOUNT_KEY);
        // The retry must find the share, although an account that sorts first has appeared since.
        plant(&rig, &format!("a{gib}x"), json!({ "kind": account_kind, "sku": account["sku"] }));
        assert_eq!(shares.create(&request).await.as_ref(), Ok(&disk));
        assert_eq!(shares.grow(&disk.id, Size::at_least(200)).await, Ok(200));
        assert_eq!(rig.cloud.shares()[0]["properties"]["shareQuota"], 200);
        for _ in 0..2 {
            shares.delete(&disk.id).await.unwrap();
        }
        assert_eq!(rig.cloud.shares(), [Value::Null; 0]);
    }
}

#[tokio::test]
async fn a_share_that_a_class_names_goes_with_the_last_of_its_volumes() {
    let rig = rig().await;
    let shares = rig.driver("file").disks(&rig.setup, &DriverOptions::default()).await.unwrap();
    let first = shares.create(&claim("pvc-1", &[("shareName", "common")])).await.unwrap().id;
    let second = shares.create(&claim("pvc-2", &[("shareName", "common")])).await.unwrap().id;

    shares.delete(&first).await.unwrap();
    shares.delete(&first).await.unwrap();
    assert_eq!(rig.cloud.shares().len(), 1);

    shares.delete(&second).await.unwrap();
    assert_eq!(rig.cloud.shares().len(), 0);
}

#[tokio::test]
async fn a_node_finds_a_share_by_its_id_or_its_context_and_its_key_in_a_secret_or_from_azure() {
    let rig = rig().await;
    plant(&rig, "files", json!({}));
    let host = rig.driver("file").host(&rig.setup, &DriverOptions::default()).await.unwrap();
    let mut by_hand = Volume::new("any-unique-text");
    by_hand.context = values(&[("sharename", "data"), ("somethingnew", "1")]);
    by_hand.secrets = Secrets::new(values(&[
        ("azurestorageaccountname", "files"),
        ("azurestorageaccountkey", "typed\n"),
    ]));

    for (volume, key) in [(Volume::new("prod-rg#files#data#"), ACCOUNT_KEY), (by_hand, "typed")] {
        let Ok(Some(Source::Share(share))) = host.locate(&volume).await else { panic!("no share") };
        assert_eq!(
            (&*share.address, &*share.environment.expose()["PASSWD"]),
            ("//files.file.storage.invalid/data", key)
        );
        assert!(!format!("{share:?}").contains(key));
    }
}
