//! Every key of `azure.json`.

const NAME: &str = "an Azure resource name";
const SWITCH: &str = "true or false";
const TEXT: &str = "text";
const ANY: &str = "anything";
const NO_CACHE: &str = "No effect: nothing is cached between syncs.";
const OWN_RETRIES: &str = "No effect: calls are always retried, as Azure's `Retry-After` says.";
const OWN_PACE: &str = "No effect: calls are paced by Azure's own throttling headers.";
const ALL_KINDS: &str = "No effect: the VM type is recognised from each Node's providerID.";
const NO_DELAY: &str = "No effect: changes are written without a delay.";
const BASIC_ONLY: &str = "No effect: it is for Basic load balancers.";

settings! { "";
    CLOUD = "cloud", TEXT, "AzurePublicCloud",
        "`AzurePublicCloud`, `AzureChinaCloud`, `AzureUSGovernmentCloud`, or `AzureStackCloud` for the endpoints in the file that `AZURE_ENVIRONMENT_FILEPATH` names.";
    MANAGER_ENDPOINT = "resourceManagerEndpoint", "an http or https URL", "",
        "Where to discover the endpoints of the cloud that `cloud` names.";
    DISABLE_STACK = "disableAzureStackCloud", SWITCH, "false",
        "Must be true with `AzureStackCloud`: Azure Stack Hub's old API is not supported.";
    TENANT = "tenantId", "a tenant ID", "", "The identity's tenant. `AZURE_TENANT_ID` overrides it.";
    SUBSCRIPTION = "subscriptionId", "a subscription ID", "", "The subscription of the VMs. Required.";
    GROUP = "resourceGroup", NAME, "", "The resource group of the VMs and public IPs. Required.";
    LOCATION = "location", "a region such as westeurope", "", "The cluster's region. Required.";
    CLIENT_ID = "aadClientId", TEXT, "", "The application's client ID. `AZURE_CLIENT_ID` overrides it.";
    CLIENT_SECRET = "aadClientSecret", TEXT, "", "The application's client secret. `AZURE_CLIENT_SECRET` overrides it.";
    CERTIFICATE = "aadClientCertPath", "a path", "", "The application's RSA certificate and key, as PKCS#12 or unencrypted PEM.";
    CERTIFICATE_PASSWORD = "aadClientCertPassword", TEXT, "", "The password of the PKCS#12 file.";
    USE_WORKLOAD_IDENTITY = "useFederatedWorkloadIdentityExtension", SWITCH, "false",
        "Signs in with a federated token. Setting `AZURE_FEDERATED_TOKEN_FILE` does the same.";
    TOKEN_FILE = "aadFederatedTokenFile", "a path", "", "The federated token file, read again for each sign-in.";
    USE_MANAGED_IDENTITY = "useManagedIdentityExtension", SWITCH, "false", "Signs in as the VM's managed identity.";
    ASSIGNED_IDENTITY = "userAssignedIdentityID", "a client ID or a resource ID", "",
        "A user-assigned identity to use in place of the system-assigned one.";
    NETWORK_SUBSCRIPTION = "networkResourceSubscriptionID", "a subscription ID", "subscriptionId", "The subscription of the network resources.";
    NETWORK_TENANT = "networkResourceTenantID", "a tenant ID", "tenantId", "The tenant of that subscription. Not for managed identities.";
    VNET = "vnetName", NAME, "", "The virtual network.";
    VNET_GROUP = "vnetResourceGroup", NAME, "resourceGroup", "The resource group of the virtual network.";
    SUBNET = "subnetName", NAME, "", "The subnet of internal frontends.";
    SECURITY_GROUP = "securityGroupName", NAME, "", "The network security group (NSG) of the Nodes. It must exist.";
    SECURITY_GROUP_GROUP = "securityGroupResourceGroup", NAME, "resourceGroup", "The resource group of the NSG.";
    ROUTE_TABLE = "routeTableName", NAME, "", "The route table for pod CIDRs. It is created if it is missing.";
    ROUTE_TABLE_GROUP = "routeTableResourceGroup", NAME, "resourceGroup", "The resource group of the route table.";
    BALANCER = "loadBalancerName", NAME, "the cluster name", "The name of the public load balancer. The internal one adds `-internal`. Ignored with `multipleStandardLoadBalancerConfigurations`.";
    BALANCER_GROUP = "loadBalancerResourceGroup", NAME, "resourceGroup", "The resource group of the load balancers.";
    PRIVATE_LINK_GROUP = "privateLinkServiceResourceGroup", NAME, "resourceGroup", "The resource group of private link services.";
    VM_TYPE = "vmType", "vmss, standard or vmssflex", "vmss", "With `vmss`, a Node without a providerID is also looked for in uniform scale sets.";
    SKU = "loadBalancerSku", "standard (the Basic sku is retired, and service gateways are not supported)", "standard", "The sku of load balancers and public IPs.";
    POOL_TYPE = "loadBalancerBackendPoolConfigurationType", "nodeIPConfiguration or nodeIP", "nodeIPConfiguration",
        "Whether backend pools hold NICs or IP addresses.";
    PRECONFIGURED = "preConfiguredBackendPoolLoadBalancerTypes", "internal, external or all", "",
        "The load balancers whose backend pools are managed by someone else. They are never deleted.";
    EXCLUDE_CONTROL_PLANE = "excludeMasterFromStandardLB", SWITCH, "true", "Keeps control-plane Nodes out of `nodeIPConfiguration` pools.";
    DISABLE_SNAT = "disableOutboundSNAT", SWITCH, "false", "Turns off outbound SNAT on load balancing rules.";
    PROBE_MODE = "clusterServiceLoadBalancerHealthProbeMode", "servicenodeport or shared", "servicenodeport",
        "With `shared`, all Services of traffic policy `Cluster` use one probe.";
    SHARED_PROBE_PORT = "clusterServiceSharedLoadBalancerHealthProbePort", "a port number", "10256", "The port of the shared probe.";
    SHARED_PROBE_PATH = "clusterServiceSharedLoadBalancerHealthProbePath", "a path", "/healthz", "Its path.";
    MUTABLE_IP_TAGS = "enableIPTagMutationForExistingPublicIP", SWITCH, "false", "Changes IP tags in place; otherwise the public IP is replaced.";
    TAGS = "tags", "a list such as a=b,c=d", "", "Tags for load balancers, the NSG, the route table, public IPs and private link services.";
    TAGS_MAP = "tagsMap", "a map of text", "", "More such tags, which may hold `=` and `,`. They override `tags`.";
    SYSTEM_TAGS = "systemTags", "a comma-separated list", "", "If set, other tags are removed unless their key starts with one of these.";
    EDGE_ZONE = "extendedLocationName", TEXT, "", "The edge zone of new resources, which then have no zones.";
    EDGE_ZONE_TYPE = "extendedLocationType", TEXT, "", "The type of that location.";
    GRACE_PERIOD = "nodeInstanceNotFoundGracePeriodInSeconds", "a number of seconds", "0", "A Node younger than this is not deleted when its VM is not found.";
    BATCH_SIZE = "putVMSSVMBatchSize", "a number", "16", "How many VMs are added to or removed from a backend pool at a time.";
    USER_AGENT = "userAgent", "printable ASCII", "", "Added to the `User-Agent` of calls to Resource Manager.";
    MULTIPLE_BALANCERS = "multipleStandardLoadBalancerConfigurations", "a list of load balancers", "",
        "Spreads Services and Nodes over several Standard load balancers. Each entry has `name` and `primaryVMSet`, and may have `allowServicePlacement`, `serviceLabelSelector`, `serviceNamespaceSelector` and `nodeSelector`. It needs `nodeIP` pools.";
    LEGACY_MULTIPLE_BALANCERS = "enableMultipleStandardLoadBalancers", ANY, "", "Refused: use multipleStandardLoadBalancerConfigurations.";
    SERVICE_GATEWAY = "serviceGatewayEnabled", ANY, "", "Refused: service gateways are not supported.";
    DATA_PLANE_IDENTITY = "aadMSIDataPlaneIdentityPath", ANY, "", "Refused unless another credential is set: data-plane identities are not supported.";
    AUXILIARY_TOKENS = "auxiliaryTokenProvider", ANY, "", "Refused: tokens from a key vault are not supported.";
    IDENTITY_SYSTEM = "identitySystem", "azure_ad (AD FS is not supported)", "azure_ad", "Who issues tokens.";
    CONFIG_TYPE = "cloudConfigType", "file (give a Secret with --cloud-config-secret-name)", "file", "Where the config comes from.";
    USE_METADATA = "useInstanceMetadata", ANY, "", "No effect: the node manager follows `--use-instance-metadata`, and the controller asks Resource Manager.";
    NO_AVAILABILITY_SETS = "disableAvailabilitySetNodes", ANY, "", ALL_KINDS;
    FLEX_NODES = "enableVmssFlexNodes", ANY, "", ALL_KINDS;
    PRIMARY_SCALE_SET = "primaryScaleSetName", ANY, "", BASIC_ONLY;
    PRIMARY_AVAILABILITY_SET = "primaryAvailabilitySetName", ANY, "", BASIC_ONLY;
    MAXIMUM_RULES = "maximumLoadBalancerRuleCount", ANY, "", BASIC_ONLY;
    MIGRATION_API = "enableMigrateToIPBasedBackendPoolAPI", ANY, "", "Refused: a pool changes its type only by being emptied and filled again.";
    ROUTE_INTERVAL = "routeUpdateIntervalInSeconds", ANY, "", NO_DELAY;
    ROUTE_WAIT = "routeUpdateWaitingInSeconds", ANY, "", NO_DELAY;
    POOL_INTERVAL = "loadBalancerBackendPoolUpdateIntervalInSeconds", ANY, "", NO_DELAY;
    BACKOFF = "cloudProviderBackoff*", ANY, "", OWN_RETRIES;
    MINIMUM_RETRY_AFTER = "enableMinimumRetryAfter", ANY, "", OWN_RETRIES;
    RATE_LIMIT = "*RateLimit*", ANY, "", OWN_PACE;
    CACHE_TTL = "*CacheTTLInSeconds", ANY, "", NO_CACHE;
    NO_CALL_CACHE = "disableAPICallCache", ANY, "", NO_CACHE;
    NO_INSTANCE_VIEW = "listVmssVirtualMachinesWithoutInstanceView", ANY, "", NO_CACHE;
}
