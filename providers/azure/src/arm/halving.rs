//! Finds the part of a merged write that Azure refuses, by trying smaller groups.

/// The groups that are still to be tried.
pub(crate) struct Halving<T> {
    groups: Vec<Vec<T>>,
    /// The splits since a write last passed.
    splits: u32,
    /// More splits than finding two culprits takes mean that the cause is nobody's.
    patience: u32,
}

impl<T: Clone> Halving<T> {
    pub(crate) fn new(all: Vec<T>) -> Self {
        let patience = 2 * (all.len().max(1).ilog2() + 1);
        Self { groups: vec![all], splits: 0, patience }
    }

    pub(crate) fn next(&mut self) -> Option<Vec<T>> {
        self.groups.pop()
    }

    /// Tries the group again as it is.
    pub(crate) fn repeat(&mut self, group: Vec<T>) {
        self.groups.push(group);
    }

    pub(crate) fn passed(&mut self) {
        self.splits = 0;
    }

    /// Splits a refused group: into the suspects and the rest, or else into halves. False if it
    /// has to be given up.
    pub(crate) fn split(&mut self, group: &[T], suspect: impl Fn(&T) -> bool) -> bool {
        if group.len() < 2 || self.splits >= self.patience {
            return false;
        }
        let (mut later, mut first): (Vec<_>, Vec<_>) = group.iter().cloned().partition(suspect);
        if later.is_empty() || first.is_empty() {
            self.splits += 1;
            first = group.to_vec();
            later = first.split_off(group.len() / 2);
        }
        self.groups.extend([later, first]);
        true
    }
}
