//! What each parameter of a StorageClass does to the account, the share and the volume.

use cloud_api::ErrorKind;
use cloud_conformance::disks::values;
use cloud_mocks::azure::{Role, SUBSCRIPTION, resource_id};
use cloud_mocks::cloud::MockCloud;
use serde_json::json;

use crate::disks::rig;
use crate::share_rig::*;

/// A StorageClass, and what must be true of its volume: `<JSON pointer>=<value>`.
const HONOURED: &[(&str, &str)] = &[
    ("skuName=Standard_ZRS", "/account/sku/name=Standard_ZRS /account/kind=StorageV2"),
    ("storageAccountType=premium_zrs", "/account/kind=FileStorage /share/shareQuota=100"),
    ("skuName=PremiumV2_LRS", "/share/shareQuota=32 /share/provisionedIops=3032"),
    ("skuName=StandardV2_LRS", "/account/kind=FileStorage /share/provisionedBandwidthMibps=61"),
    ("skuName=PremiumV2_LRS provisionedIOPS=5000", "/share/provisionedIops=5000"),
    ("skuName=PremiumV2_LRS provisionedBandwidth=200", "/share/provisionedBandwidthMibps=200"),
    ("location=eastus", "/account/location=eastus"),
    ("resourceGroup=prod-rg subscriptionID=$SUBSCRIPTION", "/id/0=prod-rg /id/6=null"),
    ("storageAccount=premium", "/id/1=premium /share/shareQuota=100"),
    ("storageAccount=fresh createAccount=true", "/id/1=fresh /account/kind=StorageV2"),
    ("tags=a=b;c=d,e tagValueDelimiter=; matchTags=true", "/account/tags/c=d,e"),
    ("selectRandomMatchingAccount=true accountQuota=200", "/share/shareQuota=5"),
    ("accountAccessTier=Cool", "/account/properties/accessTier=Cool"),
    ("enableLargeFileShares=true", "/account/properties/largeFileSharesState=Enabled"),
    ("allowBlobPublicAccess=true", "/account/properties/allowBlobPublicAccess=true"),
    ("allowCrossTenantReplication=true", "/account/properties/allowCrossTenantReplication=true"),
    (
        "allowSharedKeyAccess=false storeAccountKey=false",
        "/account/properties/allowSharedKeyAccess=false /secret=null",
    ),
    (
        "requireInfraEncryption=true",
        "/account/properties/encryption/requireInfrastructureEncryption=true",
    ),
    ("publicNetworkAccess=Disabled", "/account/properties/publicNetworkAccess=Disabled"),
    ("disableDeleteRetentionPolicy=true", "/service/shareDeleteRetentionPolicy/enabled=false"),
    (
        "skuName=Premium_LRS enableMultichannel=true",
        "/service/protocolSettings/smb/multichannel/enabled=true",
    ),
    (
        "networkEndpointType=serviceEndpoint vnetResourceGroup=prod-rg vnetName=vnet subnetName=other",
        "/account/properties/networkAcls/defaultAction=Deny \
         /account/properties/networkAcls/virtualNetworkRules/1=null",
    ),
    (
        "networkEndpointType=privateEndpoint vnetLinkName=mine privateDNSZoneResourceGroup=dns",
        "/account/properties/networkAcls/defaultAction=Deny",
    ),
    ("useDataPlaneAPI=true shareAccessTier=Cool", "/calls=1 /share/accessTier=Cool"),
    ("useDataPlaneAPI=oauth accessTier=Hot", "/calls=0 /share/accessTier=Hot"),
    (
        "protocol=nfs rootSquashType=AllSquash mountPermissions=0750 fsGroupChangePolicy=None",
        "/share/enabledProtocols=NFS /share/rootSquash=AllSquash /secret=null \
         /account/properties/supportsHttpsTrafficOnly=false /context/mountPermissions=0750",
    ),
    ("fsType=nfs encryptInTransit=false", "/context/protocol=nfs /account/sku/name=Premium_LRS"),
    (
        "shareName=of-${pvc.metadata.name}",
        "/id/2=of-data /share/metadata/createdBy=file.csi.azure.com",
    ),
    ("shareNamePrefix=team", "/id/2=team-pvc-28 /id/4="),
    (
        "folderName=/${pvc.metadata.namespace}/a/ createFolderIfNotExist=true",
        "/context/folderName=shop/a",
    ),
    ("secretName=mine secretNamespace=ops useSecretCache=true", "/secret=ops/mine /id/5=ops"),
    ("getLatestAccountKey=true", "/context/secretnamespace=shop /id/5=shop"),
    ("clientID=abc tenantID=def", "/context/clientID=abc"),
    ("server=a.example storageEndpointSuffix=example", "/context/server=a.example"),
    (
        "mountWithManagedIdentity=false mountWithOAuthToken=false \
         mountWithWorkloadIdentityToken=false confidentialContainerLabel=a runtimeClassHandler=b",
        "/share/enabledProtocols=SMB",
    ),
];

/// A StorageClass, and a word that its error must contain.
const REFUSED: &[(&str, &str)] = &[
    ("diskName=a.vhd", "diskName"),
    ("fsType=ext4", "VHD"),
    ("mountWithManagedIdentity=true", "Kerberos"),
    ("mountWithOAuthToken=1", "Kerberos"),
    ("mountWithWorkloadIdentityToken=True", "Kerberos"),
    ("protocol=nfs encryptInTransit=true", "encryptInTransit"),
    ("protocol=nfs skuName=Standard_LRS", "Premium"),
    ("protocol=nfs fsType=cifs", "fsType"),
    ("protocol=ftp", "protocol"),
    ("skuName=Standard_LRS enableMultichannel=true", "enableMultichannel"),
    ("allowSharedKeyAccess=false", "storeAccountKey"),
    ("networkEndpointType=privateEndpoint subnetName=a,b", "subnetName"),
    ("privateDNSZoneResourceGroup=dns", "networkEndpointType"),
    ("folderName=a/../b", "folderName"),
    ("folderName=${pvc.metadata.name}", "folderName"),
    ("shareName=${pvc.metadata.name}", "shareName"),
    ("secretNamespace=a#b", "secretNamespace"),
    ("mountPermissions=rwx", "mountPermissions"),
    ("accountQuota=5", "accountQuota"),
];

fn pairs(text: &str) -> Vec<(&str, &str)> {
    text.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect()
}

#[tokio::test]
async fn each_parameter_is_honoured() {
    let rig = rig().await;
    plant(&rig, "premium", json!({ "kind": "FileStorage", "sku": { "name": "Premium_LRS" } }));
    let shares = controller(&rig).await;
    for (number, (class, facts)) in HONOURED.iter().enumerate() {
        let class = class.replace("$SUBSCRIPTION", SUBSCRIPTION);
        let names = "csi.storage.k8s.io/pvc/name=data csi.storage.k8s.io/pvc/namespace=shop";
        let request = claim(&format!("pvc-{number}"), &[pairs(&class), pairs(names)].concat());
        rig.driver("file").check(&request.parameters).unwrap();
        rig.cloud.tap().forget();

        let disk = shares.create(&request).await.unwrap_or_else(|error| panic!("{class}: {error}"));

        let account = account_id(place(&disk.id).0);
        let state = json!({
            "id": disk.id.split('#').collect::<Vec<_>>(),
            "context": disk.context,
            "secret": disk.secret.as_ref().map(|(it, _)| format!("{}/{}", it.namespace, it.name)),
            "account": rig.cloud.get(&account),
            "service": rig.cloud.get(&format!("{account}/fileServices/default"))["properties"],
            "share": stored_share(&rig, &disk.id)["properties"],
            "calls": rig.cloud.tap().count("PUT share"),
        });
        for (pointer, expected) in pairs(facts) {
            let found = state.pointer(pointer).cloned().unwrap_or_default().to_string();
            assert_eq!(found.trim_matches('"'), expected, "{class}: {pointer}");
        }
        assert_eq!(controller(&rig).await.create(&request).await, Ok(disk), "{class}");
    }
    assert_eq!(rig.cloud.shares().len(), HONOURED.len());
}

#[tokio::test]
async fn what_cannot_be_honoured_is_refused_by_name_before_any_call() {
    let rig = rig().await;
    let shares = controller(&rig).await;
    rig.cloud.tap().forget();
    for (class, word) in REFUSED {
        let error = shares.create(&claim("pvc-1", &pairs(class))).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(word), "{error}");
    }
    assert_eq!(rig.cloud.tap().calls(), []);
}

#[tokio::test]
async fn the_tables_have_every_parameter() {
    let classes = HONOURED.iter().chain(REFUSED).flat_map(|(class, _)| pairs(class));
    let tested = values(&classes.collect::<Vec<_>>());
    for setting in rig().await.driver("file").info().parameters {
        assert!(tested.contains_key(setting.name), "{}", setting.name);
    }
}

#[tokio::test]
async fn an_nfs_account_admits_only_the_subnets_and_each_gets_the_service_endpoint() {
    let rig = rig().await;
    rig.cloud.state().role = Some(Role::storage());
    let nsg = rig.cloud.get("networkSecurityGroups/nsg")["id"].clone();
    rig.cloud.edit("virtualNetworks/vnet", |vnet| {
        let subnet = &mut vnet["properties"]["subnets"][0]["properties"];
        subnet["networkSecurityGroup"] = json!({ "id": nsg });
        subnet["serviceEndpoints"] = json!([{ "service": "Microsoft.Sql" }]);
    });
    // This account is open to all networks, so it is unfit for NFS, which has no other protection.
    let open = json!({ "supportsHttpsTrafficOnly": false });
    let sku = json!({ "name": "Premium_LRS" });
    plant(&rig, "aopen", json!({ "kind": "FileStorage", "sku": sku, "properties": open }));
    let shares = controller(&rig).await;

    let disk = shares.create(&claim("pvc-1", &[("protocol", "nfs")])).await.unwrap();

    let (account, share) = place(&disk.id);
    let rule = |name| {
        let id = resource_id(&format!("Microsoft.Network/virtualNetworks/vnet/subnets/{name}"));
        json!({ "id": id, "action": "Allow" })
    };
    assert_eq!(
        rig.cloud.get(&account_id(account))["properties"]["networkAcls"],
        json!({ "defaultAction": "Deny", "virtualNetworkRules": [rule("nodes"), rule("other")] })
    );
    let subnet = rig.cloud.get("virtualNetworks/vnet/subnets/nodes")["properties"].take();
    let storage = json!({ "service": "Microsoft.Storage", "locations": ["westeurope"] });
    assert_eq!(subnet["serviceEndpoints"], json!([{ "service": "Microsoft.Sql" }, storage]));
    assert_eq!((&subnet["networkSecurityGroup"]["id"], share), (&nsg, "pvcn-1"));
    let smb = shares.create(&claim("pvc-2", &[("skuName", "Premium_LRS")])).await.unwrap();
    assert!(![account, "aopen"].contains(&place(&smb.id).0));
}

#[tokio::test]
async fn a_private_endpoint_comes_with_its_dns_zone_link_and_zone_group_made_once() {
    let rig = rig().await;
    rig.cloud.state().role = Some(Role::storage());
    let class = [("networkEndpointType", "privateEndpoint")];

    let disk = controller(&rig).await.create(&claim("pvc-1", &class)).await.unwrap();

    let account = place(&disk.id).0;
    assert_eq!(disk.context["server"], format!("{account}.privatelink.file.storage.invalid"));
    let zone = "privateDnsZones/privatelink.file.storage.invalid";
    let endpoint = format!("privateEndpoints/{account}-pvtendpoint");
    let link = rig.cloud.get(&format!("{zone}/virtualNetworkLinks/vnet-vnetlink"));
    let vnet = rig.cloud.get("virtualNetworks/vnet");
    assert_eq!(link["properties"]["virtualNetwork"]["id"], vnet["id"]);
    let subnet = rig.cloud.get("virtualNetworks/vnet/subnets/nodes");
    assert_eq!(rig.cloud.get(&endpoint)["properties"]["subnet"]["id"], subnet["id"]);
    let group = rig.cloud.get(&format!("{endpoint}/privateDnsZoneGroups/{account}-dnszonegroup"));
    let entry = &group["properties"]["privateDnsZoneConfigs"][0]["properties"];
    assert_eq!(entry["privateDnsZoneId"], rig.cloud.get(zone)["id"]);

    rig.cloud.tap().forget();
    controller(&rig).await.create(&claim("pvc-2", &class)).await.unwrap();
    assert_eq!(rig.cloud.tap().writes().len(), 1);
}

#[tokio::test]
async fn two_claims_whose_long_names_start_alike_get_two_shares() {
    let rig = rig().await;
    let (shares, host) = (controller(&rig).await, node(&rig).await);
    for tail in ["a", "b"] {
        let name = format!("{}{tail}", "x".repeat(63));
        let class = [("shareName", "${pvc.metadata.name}"), ("csi.storage.k8s.io/pvc/name", &name)];
        let disk = shares.create(&claim(&format!("pvc-{tail}"), &class)).await.unwrap();
        let mount = locate(host.as_ref(), &volume_of(&disk)).await.unwrap();
        assert!(mount.address.ends_with(place(&disk.id).1));
    }
    assert_eq!(rig.cloud.shares().len(), 2);
}
