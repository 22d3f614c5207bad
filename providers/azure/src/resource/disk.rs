//! The properties with which a managed disk or a snapshot is created.

model! {
    DiskProperties {
        creation_data: CreationData,
        #[serde(rename = "diskSizeGB")]
        size_gib: u64,
        #[serde(rename = "diskIOPSReadWrite")]
        iops: Option<u32>,
        #[serde(rename = "diskMBpsReadWrite")]
        throughput: Option<u32>,
        max_shares: Option<i32>,
        bursting_enabled: bool,
        encryption: Option<Encryption>,
        network_access_policy: String,
        public_network_access: String,
        disk_access_id: Option<String>,
    }

    SnapshotProperties {
        creation_data: CreationData,
        incremental: Option<bool>,
        data_access_auth_mode: Option<String>,
        network_access_policy: String,
        public_network_access: String,
        disk_access_id: Option<String>,
    }

    CreationData {
        create_option: String,
        source_resource_id: String,
        performance_plus: bool,
        logical_sector_size: Option<u32>,
    }

    Encryption {
        disk_encryption_set_id: String,
        #[serde(rename = "type")]
        kind: String,
    }
}

impl CreationData {
    /// A copy of the disk or snapshot with this ID. An empty ID means an empty disk.
    pub(crate) fn from_source(id: &str) -> Self {
        let create_option = if id.is_empty() { "Empty" } else { "Copy" };
        Self {
            create_option: create_option.into(),
            source_resource_id: id.into(),
            ..Self::default()
        }
    }
}
