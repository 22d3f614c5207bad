//! Reads annotations and collects the warnings about them.

use std::cell::RefCell;
use std::collections::BTreeSet;

use cloud_api::{Annotations, Error, Result, Service, Setting, Warning};

use crate::load_balancers::annotations as known;
use crate::resource::id::is_name;

const PREFIX: &str = "service.beta.kubernetes.io/";

/// An annotation, and the port for the `<n>` in its name, if it has one.
#[derive(Clone, Copy)]
pub(super) struct Key(pub Setting, pub u16);

impl From<Setting> for Key {
    fn from(setting: Setting) -> Self {
        Self(setting, 0)
    }
}

impl Key {
    pub(super) fn name(&self) -> String {
        self.0.name.replace("<n>", &self.1.to_string())
    }

    fn refuse(&self, value: &str) -> Error {
        Error::invalid(self.0.refuse(value).to_string().replacen("<n>", &self.1.to_string(), 1))
    }
}

pub(super) struct Reader<'a> {
    pub service: &'a Service,
    warnings: RefCell<BTreeSet<Warning>>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(service: &'a Service) -> Self {
        let ours = |name: &str| {
            let rest = name.strip_prefix(PREFIX).unwrap_or_default();
            (rest.starts_with("azure") || rest.starts_with("port_")) && !Self::is_known(name)
        };
        let warnings = Annotations::new(&service.annotations).unknown(known::ALL, ours);
        Self { service, warnings: RefCell::new(warnings.into_iter().collect()) }
    }

    pub(super) fn is_known(name: &str) -> bool {
        let rest = name.strip_prefix(PREFIX).and_then(|name| name.strip_prefix("port_"));
        match rest.and_then(|rest| rest.split_once('_')?.0.parse().ok()) {
            Some(port) => known::ALL.iter().any(|&setting| Key(setting, port).name() == name),
            None => known::ALL.iter().any(|setting| setting.name == name),
        }
    }

    pub(super) fn raw(&self, key: impl Into<Key>) -> Option<&'a str> {
        self.service.annotations.get(&key.into().name()).map(String::as_str)
    }

    pub(super) fn text(&self, key: impl Into<Key>) -> Option<&'a str> {
        self.raw(key).map(str::trim).filter(|text| !text.is_empty())
    }

    pub(super) fn parse<T>(
        &self,
        key: impl Into<Key>,
        parse: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<Option<T>> {
        let key = key.into();
        self.text(key).map(|text| parse(text).ok_or_else(|| key.refuse(text))).transpose()
    }

    pub(super) fn name(&self, setting: Setting) -> Result<Option<String>> {
        self.parse(setting, |text| is_name(text).then(|| text.to_owned()))
    }

    /// A comma-separated list. One that has only commas is invalid, not empty.
    pub(super) fn list<T>(
        &self,
        setting: Setting,
        item: impl Fn(&str) -> Option<T>,
    ) -> Result<Vec<T>> {
        let items = Annotations::new(&self.service.annotations).list(&setting);
        let all = |_| items.iter().map(|text| item(text)).collect::<Option<Vec<_>>>();
        Ok(self.parse(setting, |text| all(text).filter(|all| !all.is_empty()))?.unwrap_or_default())
    }

    /// As in Go, any value but `true` (in any case) means false. An invalid one gets a warning.
    pub(super) fn switch(&self, key: impl Into<Key>) -> bool {
        self.strict_switch(key).unwrap_or_else(|error| {
            self.warn("InvalidAnnotation", format!("{error}; it counts as false"));
            false
        })
    }

    /// For a switch that restricts access, where a mistyped `true` must be an error.
    pub(super) fn strict_switch(&self, key: impl Into<Key>) -> Result<bool> {
        Ok(self.parse(key, |text| text.to_lowercase().parse().ok())?.unwrap_or(false))
    }

    /// Warns that those of `settings` which are set have no effect.
    pub(super) fn warn_ignored(&self, settings: &[Setting], why: &str) {
        for setting in settings.iter().filter(|&&setting| self.text(setting).is_some()) {
            self.warn("IgnoredAnnotation", format!("{} has no effect {why}", setting.name));
        }
    }

    pub(super) fn warn(&self, reason: &'static str, message: String) {
        self.warnings.borrow_mut().insert(Warning::new(reason, message));
    }

    pub(super) fn into_warnings(self) -> Vec<Warning> {
        self.warnings.into_inner().into_iter().collect()
    }
}
