//! Adds a NIC, a VMSS or a VMSS instance to a backend pool, and removes it.

use super::Pool;
use crate::config::Config;
use crate::resource::id::ancestor;
use crate::resource::network::{Nic, primary};
use crate::resource::vm::{NicTemplates, ScaleSet, Vm};
use crate::resource::{Id, Name, Reference, Resource};

/// Why a resource cannot be added to a pool.
pub(super) enum JoinError {
    /// It has no IP configuration of the pool's family.
    NoAddress,
    /// Azure allows a VM on only one public and one internal load balancer.
    OtherBalancer(Name),
}

pub(super) trait MemberResource: Clone {
    const KIND: &str;

    fn nics(&self) -> &[Resource<Nic>];

    fn nics_mut(&mut self) -> &mut [Resource<Nic>];

    /// The body of its PUT.
    fn request(&self) -> Self;

    /// As in Go, an instance that is not running is not written.
    fn is_active(&self) -> bool {
        true
    }

    /// Whether it must be rewritten to clear its `Failed` state first. A failed NIC in a pool
    /// blocks every write of that load balancer.
    fn needs_repair(&self) -> bool {
        false
    }

    fn is_in(&self, pool: &Id) -> bool {
        let configurations = self.nics().iter().flat_map(|nic| &nic.ip_configurations);
        configurations.flat_map(|it| it.pools.iter().flatten()).any(|it| it.id == *pool)
    }

    fn join(&mut self, config: &Config, pool: &Pool) -> Result<(), JoinError> {
        let main = primary(self.nics(), |nic| nic.primary);
        let nic = self.nics_mut().get_mut(main).ok_or(JoinError::NoAddress)?;
        let index = nic.index_for(pool.family).ok_or(JoinError::NoAddress)?;
        let configuration = nic.ip_configurations.get_mut(index).ok_or(JoinError::NoAddress)?;
        let ours = config.balancer_id.last();
        for other in configuration.pools.iter().flatten() {
            let balancer = Id::from(ancestor(&other.id, 1)).last();
            if balancer != ours && balancer.key().strip_suffix("-internal") != Some(ours.key()) {
                return Err(JoinError::OtherBalancer(balancer));
            }
        }
        configuration.pools.get_or_insert_default().push(Reference::to(&pool.id));
        Ok(())
    }

    fn leave(&mut self, pool: &Id) {
        let configurations = self.nics_mut().iter_mut().flat_map(|nic| &mut nic.ip_configurations);
        for pools in configurations.filter_map(|it| it.pools.as_mut()) {
            pools.retain(|it| it.id != *pool);
        }
    }
}

impl MemberResource for Resource<Nic> {
    const KIND: &str = "network interface";

    fn nics(&self) -> &[Self] {
        std::slice::from_ref(self)
    }

    fn nics_mut(&mut self) -> &mut [Self] {
        std::slice::from_mut(self)
    }

    fn request(&self) -> Self {
        self.clone()
    }

    fn needs_repair(&self) -> bool {
        self.has_failed()
    }
}

/// Only some fields are sent: Compute keeps the others, which would need secrets that it never
/// returns.
impl MemberResource for Resource<Vm> {
    const KIND: &str = "scale set instance";

    fn nics(&self) -> &[Resource<Nic>] {
        &self.network_profile_configuration.nics
    }

    fn nics_mut(&mut self) -> &mut [Resource<Nic>] {
        &mut self.network_profile_configuration.nics
    }

    fn request(&self) -> Self {
        let mut body =
            Self { location: self.location.clone(), etag: self.etag.clone(), ..Self::default() };
        body.hardware_profile = self.hardware_profile.clone();
        body.network_profile_configuration = self.network_profile_configuration.clone();
        body
    }

    fn is_active(&self) -> bool {
        matches!(self.power_state(), Some("running" | "starting"))
    }
}

impl MemberResource for Resource<ScaleSet> {
    const KIND: &str = "scale set";

    fn nics(&self) -> &[Resource<Nic>] {
        &self.profile.network_profile.nics
    }

    fn nics_mut(&mut self) -> &mut [Resource<Nic>] {
        &mut self.profile.network_profile.nics
    }

    fn request(&self) -> Self {
        let mut body = Self {
            location: self.location.clone(),
            extended_location: self.extended_location.clone(),
            etag: self.etag.clone(),
            ..Self::default()
        };
        body.profile.network_profile = NicTemplates {
            nics: self.nics().to_vec(),
            network_api_version: self.is_flexible().then(|| "2020-11-01".into()),
            ..NicTemplates::default()
        };
        body
    }
}
