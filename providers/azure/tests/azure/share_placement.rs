//! Which storage account a share goes into, with whose credentials, and at what rate.

use std::time::Duration;

use cloud_api::{ConfigFile, DriverOptions, ErrorKind, Parameters, Secrets, Size};
use cloud_conformance::disks::{kind, values};
use cloud_mocks::azure::ACCOUNT_KEY;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::tap::{Fault, Refusal};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::disks::rig;
use crate::share_rig::*;

#[tokio::test]
async fn a_hundred_claims_in_a_row_or_at_once_meet_no_throttled_call() {
    let classes: [Pairs; 4] =
        [&[], &[("protocol", "nfs")], &[("useDataPlaneAPI", "true")], &[("accountQuota", "200")]];
    for class in classes {
        for (at_once, latency) in [(1, 0), (1, 100), (100, 0), (100, 100)] {
            let mut rig = rig().await;
            rig.make_harsh(Harshness::SEARCH).await;
            rig.cloud.tap().set_latency(Duration::from_millis(latency));
            let shares = controller(&rig).await;
            let claims: Vec<_> = (0..100).map(|n| claim(&format!("pvc-{n}"), class)).collect();

            let made = stream::iter(&claims).map(|it| shares.create(it)).buffer_unordered(at_once);
            made.try_collect::<Vec<_>>().await.unwrap();

            let throttled = rig.cloud.tap().calls().into_iter().find(|call| call.status == 429);
            assert_eq!(throttled, None, "{class:?}, {at_once} at once");
            assert_eq!(rig.cloud.shares().len(), 100);
            assert!(rig.cloud.accounts().len() <= 3);
            tokio::time::resume();
        }
    }
}

#[tokio::test]
async fn a_full_account_is_followed_by_a_new_one_and_used_again_once_it_has_room() {
    for data_plane in ["false", "true"] {
        let rig = rig().await;
        let shares = controller(&rig).await;
        let large = |name| {
            let class = [("skuName", "Premium_LRS"), ("useDataPlaneAPI", data_plane)];
            let mut request = claim(name, &class);
            request.size = Size::at_least(60_000);
            request
        };

        let first = shares.create(&large("pvc-1")).await.unwrap().id;
        let second = shares.create(&large("pvc-2")).await.unwrap().id;

        assert_ne!(place(&first).0, place(&second).0);
        shares.delete(&first).await.unwrap();
        assert_eq!(controller(&rig).await.create(&large("pvc-2")).await.unwrap().id, second);
        let third = shares.create(&large("pvc-3")).await.unwrap().id;
        assert_eq!((place(&third).0, rig.cloud.accounts().len()), (place(&first).0, 2));
        tokio::time::resume();
    }
}

#[tokio::test]
async fn create_account_and_account_quota_make_more_accounts_and_random_selection_uses_all() {
    for (parameter, planted, used) in [
        (("createAccount", "true"), 0, 8),
        (("accountQuota", "150"), 0, 4),
        (("selectRandomMatchingAccount", "true"), 2, 2),
        (("selectRandomMatchingAccount", "false"), 2, 1),
    ] {
        let rig = rig().await;
        (0..planted).for_each(|n| plant(&rig, &format!("old{n}"), json!({})));
        let (shares, mut accounts) = (controller(&rig).await, std::collections::BTreeSet::new());
        for n in 0..8 {
            let mut request = claim(&format!("pvc-{n}"), &[parameter]);
            request.size = Size::at_least(100);
            accounts.insert(place(&shares.create(&request).await.unwrap().id).0.to_owned());
        }
        assert_eq!(accounts.len(), used, "{parameter:?}");
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_strangers_share_in_an_account_that_is_not_to_be_used_is_not_handed_out() {
    let rig = rig().await;
    plant(&rig, "private", json!({ "tags": { "skip-matching": "" } }));
    let theirs = format!("{}/fileServices/default/shares/data", account_id("private"));
    rig.cloud.put(&theirs, json!({ "properties": { "shareQuota": 5 } }));

    let disk = controller(&rig).await.create(&claim("pvc-1", &[("shareName", "data")])).await;

    assert_ne!(place(&disk.unwrap().id).0, "private");
}

#[tokio::test]
async fn a_new_claim_stores_a_rotated_key_over_the_old_one_unless_the_secret_is_the_users() {
    let rig = rig().await;
    plant(&rig, "files", json!({}));
    let shares = controller(&rig).await;
    shares.create(&claim("pvc-1", &[])).await.unwrap();
    let first = rig.cloud.rotate_key("files", 0);

    let usual = shares.create(&claim("pvc-2", &[])).await.unwrap();
    let second = rig.cloud.rotate_key("files", 1);
    let class = [("secretName", "mine"), ("getLatestAccountKey", "true")];
    let named = shares.create(&claim("pvc-3", &class)).await.unwrap();

    assert_eq!((usual.replaces_secret, usual.secret.unwrap().1), (true, secret("files", &first)));
    assert_eq!((named.replaces_secret, named.secret.unwrap().1), (false, secret("files", &second)));
}

#[tokio::test]
async fn a_secret_alone_serves_a_share_in_its_account_with_or_without_a_cloud_config() {
    for configured in [true, false] {
        let mut rig = rig().await;
        plant(&rig, "another", json!({}));
        plant(&rig, "mine", json!({}));
        let key = rig.cloud.rotate_key("mine", 0);
        rig.setup.config = rig.setup.config.filter(|_| configured);
        let plain = controller(&rig).await;
        let shares = plain.clone().with_secrets(&secret("mine", &key)).unwrap().unwrap();
        rig.cloud.tap().forget();

        let disk = shares.create(&claim("pvc-1", &[])).await.unwrap();

        assert_eq!((place(&disk.id), &disk.secret), (("mine", "pvc-1"), &None));
        // The Go driver leaves the account out of such an id.
        let of_go = "prod-rg##pvc-1###default";
        assert_eq!(shares.grow(of_go, Size::at_least(9)).await, Ok(9));
        assert_eq!(shares.find(&disk.id).await.unwrap().gib, 9);
        assert_eq!(kind(plain.delete(of_go).await), ErrorKind::Unready);
        assert_eq!(
            kind(shares.delete("prod-rg#another#pvc-1###default").await),
            ErrorKind::Invalid
        );
        assert_eq!(rig.cloud.shares().len(), 1);
        shares.delete(of_go).await.unwrap();
        assert_eq!(rig.cloud.shares().len(), 0);
        assert!(rig.cloud.tap().calls().iter().all(|call| call.api == "files"));
        assert_eq!(plain.create(&claim("pvc-2", &[])).await.is_ok(), configured);
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_secret_that_is_wrong_or_incomplete_is_refused_without_showing_it() {
    let rig = rig().await;
    plant(&rig, "mine", json!({}));
    rig.cloud.rotate_key("mine", 0);
    let shares = controller(&rig).await;
    let with = |pairs: Pairs| shares.clone().with_secrets(&Secrets::new(values(pairs)));

    assert!(with(&[("other", "x")]).unwrap().is_none());
    assert!(with(&[("accountname", "mine")]).is_err());
    let stale = with(&[("accountName", "mine"), ("accountKey", ACCOUNT_KEY)]).unwrap().unwrap();
    let error = stale.create(&claim("pvc-1", &[])).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Denied && !error.to_string().contains(ACCOUNT_KEY));
    let elsewhere = claim("pvc-1", &[("storageAccount", "another")]);
    assert_eq!(kind(stale.create(&elsewhere).await), ErrorKind::Invalid);
}

#[tokio::test]
async fn a_refusal_after_a_lost_reply_is_not_final_since_the_share_exists() {
    let rig = rig().await;
    rig.cloud.tap().fail("PUT shares", 1, Fault::LoseReply);
    rig.cloud.tap().fail("PUT shares", 1, Fault::Refuse(Refusal::Denied));

    let outcome = controller(&rig).await.create(&claim("pvc-1", &[])).await;

    assert_eq!((kind(outcome), rig.cloud.shares().len()), (ErrorKind::Transient, 1));
}

#[tokio::test]
async fn attributes_change_a_shares_performance_and_an_outage_is_its_condition() {
    let rig = rig().await;
    let shares = controller(&rig).await;
    let mut request = claim("pvc-1", &[("skuName", "PremiumV2_LRS"), ("provisionedIOPS", "4000")]);
    request.attributes = values(&[("provisionedIOPS", "5000")]);
    let id = shares.create(&request).await.unwrap().id;

    shares.modify(&id, &values(&[("provisionedbandwidth", "200")])).await.unwrap();

    let share = stored_share(&rig, &id)["properties"].take();
    assert_eq!([&share["provisionedIops"], &share["provisionedBandwidthMibps"]], [5000, 200]);
    assert_eq!(kind(shares.modify(&id, &values(&[("skuName", "x")])).await), ErrorKind::Invalid);
    assert_eq!(shares.find(&id).await.unwrap().problem, None);
    rig.cloud.force(&account_id(place(&id).0), |account| {
        account["properties"]["statusOfPrimary"] = "unavailable".into();
    });
    assert!(shares.find(&id).await.unwrap().problem.unwrap().contains("unavailable"));
}

#[tokio::test]
async fn keys_about_load_balancers_do_not_stop_the_driver_and_its_flags_name_it_to_azure() {
    let mut rig = rig().await;
    let keys = json!({
        "loadBalancerSku": "basic", "enableMultipleStandardLoadBalancers": true,
        "aadClientSecret": null,
    });
    rig.setup.config = Some(ConfigFile::new("azure.json", &rig.cloud.config_with(keys)));
    let without_credentials = controller(&rig).await.create(&claim("pvc-1", &[])).await;
    assert!(without_credentials.unwrap_err().to_string().contains("aadClientSecret"));

    rig.setup.env.insert("AZURE_CLIENT_SECRET".into(), cloud_mocks::azure::SECRET.into());
    assert!(rig.driver("disk").disks(&rig.setup, &DriverOptions::default()).await.is_ok());
    assert!(rig.try_restart().await.is_err(), "the cloud controller must still refuse them");
    let (driver, mut options) = (rig.driver("file"), DriverOptions::default());
    let flags = values(&[("custom-user-agent", "mine"), ("user-agent-suffix", "OSS-helm")]);
    options.options = Parameters::strict(&flags, &driver.info().options).unwrap();
    rig.cloud.tap().overhear(|request| {
        if request.uri().path().starts_with("/subscriptions/") {
            assert!(request.headers()["user-agent"].to_str().unwrap().ends_with(" mine OSS-helm"));
        }
    });
    driver.disks(&rig.setup, &options).await.unwrap().create(&claim("pvc-1", &[])).await.unwrap();
}
