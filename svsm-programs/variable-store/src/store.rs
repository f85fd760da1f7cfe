//! UEFI's variable services, with the statuses that edk2's own store returns.

use crate::saved::{Contents, Saved};
use crate::{keys, name, quota, signatures};
use alloc::vec::Vec;
use uefi::Status;
use virtfw_libefi::efivar::auth::{auth_to_esl, esl_to_auth};
use virtfw_libefi::efivar::ids;
use virtfw_libefi::efivar::types::{EfiVar, EfiVarAttr, EfiVarId};
use virtfw_libefi::types::EfiTime;
use virtfw_varstore::store::{EfiVarStore, EfiVarStoreConfig};

/// How far the boot has come. It never goes back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// Only the firmware has run. It may add policies, which do not bind it yet.
    Firmware,
    /// After the end of DXE.
    Boot,
    /// After ExitBootServices.
    Runtime,
}

/// The answer to QueryVariableInfo, in bytes.
pub struct Space {
    pub total: usize,
    pub free: usize,
    pub largest_variable: usize,
}

pub struct Store {
    /// It never learns of [`Phase::Runtime`], in which it would ignore a lock that depends on a hidden variable.
    inner: EfiVarStore,
    phase: Phase,
    saved: Saved,
    /// Of the quotas.
    used_volatile: usize,
    used_non_volatile: usize,
    used_by_policies: usize,
    locks: Vec<EfiVarId>,
}

fn require(condition: bool, otherwise: Status) -> Result<(), Status> {
    condition.then_some(()).ok_or(otherwise)
}

fn status(error: uefi::Error<&str>) -> Status {
    error.status()
}

impl Store {
    /// A store with the variables of `state`. If the image has keys, they hide those of the state, which keeps its own.
    pub fn start(image_keys: Vec<EfiVar>, state: &[u8]) -> Option<Self> {
        let secure_boot = !image_keys.is_empty();
        let mut contents = Contents::parse(state)?;
        if secure_boot && !contents.secure_boot {
            // shim trusts these, since only signed code can write them. Under the other image, any code could.
            contents.variables.retain(|variable| variable.attr().runtime_access());
        }
        let mut store = Self {
            inner: EfiVarStore::new(),
            phase: Phase::Firmware,
            saved: Saved::new(secure_boot),
            used_volatile: 0,
            used_non_volatile: 0,
            used_by_policies: 0,
            locks: Vec::new(),
        };
        // With a PK, Secure Boot is on, and no variable turns it off.
        store.inner.configure(EfiVarStoreConfig::new_sb());
        store.inner.reset();
        for variable in &contents.variables {
            store.used_non_volatile += quota::cost(variable, variable.data());
            let fits = store.used_non_volatile <= quota::VARIABLES;
            if !fits || !variable.attr().non_volatile() || check_name(variable, variable.attr()).is_err() {
                return None;
            }
            store.saved.add(variable);
        }
        contents.variables.retain(|variable| !(secure_boot && keys::is_key(variable)));
        // PK comes last, since it locks the other keys.
        let all = contents.variables.into_iter().chain(image_keys);
        let (pk, others): (Vec<_>, Vec<_>) = all.partition(|variable| &**variable == ids::PK);
        others.iter().chain(&pk).try_for_each(|variable| store.put(variable)).ok()?;
        Some(store)
    }

    /// The state, if it has changed since the last call.
    pub fn take_changed_state(&mut self) -> Option<&[u8]> {
        self.saved.take_changed()
    }

    /// Moves on to `phase`, unless the boot is past it.
    pub fn reach(&mut self, phase: Phase) {
        self.phase = self.phase.max(phase);
        if self.phase > Phase::Firmware {
            self.inner.end_of_dxe();
            self.inner.policy_lock();
        }
    }

    fn is_visible(&self, attributes: EfiVarAttr) -> bool {
        attributes.bootservice_access() && (self.phase < Phase::Runtime || attributes.runtime_access())
    }

    /// GetVariable.
    pub fn get(&self, id: &EfiVarId) -> Result<&EfiVar, Status> {
        self.inner.get(id).ok().filter(|variable| self.is_visible(variable.attr())).ok_or(Status::NOT_FOUND)
    }

    /// GetNextVariableName.
    pub fn next(&self, id: &EfiVarId) -> Result<&EfiVarId, Status> {
        require(id.name().is_empty() || self.get(id).is_ok(), Status::INVALID_PARAMETER)?;
        let mut next = self.inner.get_next(id).map_err(status)?;
        while self.get(next).is_err() {
            next = self.inner.get_next(next).map_err(status)?;
        }
        Ok(next)
    }

    /// QueryVariableInfo.
    pub fn space(&self, attributes: EfiVarAttr) -> Result<Space, Status> {
        require(!attributes.hardware_error() && !attributes.auth_wr_access(), Status::UNSUPPORTED)?;
        require(attributes.reserved() == 0 && self.is_visible(attributes), Status::INVALID_PARAMETER)?;
        let total = quota::VARIABLES - if self.phase == Phase::Runtime { quota::BOOT_RESERVE } else { 0 };
        let used = if attributes.non_volatile() { self.used_non_volatile } else { self.used_volatile };
        let free = total.saturating_sub(used);
        Ok(Space {
            total,
            free,
            largest_variable: free.saturating_sub(quota::OVERHEAD).min(quota::MAX_VARIABLE),
        })
    }

    /// SetVariable.
    pub fn set(&mut self, id: EfiVarId, attributes: EfiVarAttr, data: &[u8]) -> Result<(), Status> {
        let append = attributes.append_write();
        let deletes = attributes.into_bits() == 0;
        let old = self.inner.get(&id).ok();
        if let Some(old) = old {
            let writable =
                self.is_visible(old.attr()) && (self.phase < Phase::Runtime || old.attr().non_volatile());
            require(writable, Status::WRITE_PROTECTED)?;
        }
        if deletes {
            require(!keys::is_read_only(&id), Status::WRITE_PROTECTED)?;
            let old = old.ok_or(Status::NOT_FOUND)?;
            require(!keys::is_key(&id), Status::SECURITY_VIOLATION)?;
            return self.replace(EfiVar::new_from_slice(id, old.attr(), &[]));
        }
        let attributes = attributes.with_append_write(false);
        check_name(&id, attributes)?;
        require(old.is_none_or(|old| old.attr() == attributes), Status::INVALID_PARAMETER)?;
        let kept = old.filter(|_| append).map(EfiVar::data).unwrap_or_default();
        if !data.is_empty() {
            quota::check_heap(if keys::is_key(&id) {
                quota::KEY_WORK
            } else {
                2 * (kept.len() + data.len())
            })?;
        }
        let value = match keys::is_key(&id) {
            true => self.key_value(&id, kept, data)?,
            false => [kept, data].concat(),
        };
        if value.is_empty() && old.is_none() {
            return require(append, Status::NOT_FOUND);
        }
        require(self.phase < Phase::Runtime || attributes.non_volatile(), Status::INVALID_PARAMETER)?;
        self.replace(EfiVar::new_with_vec(id, attributes, value))
    }

    /// What a key holds after `update`. In setup mode UEFI checks no signature, and outside it this store cannot.
    fn key_value(&self, id: &EfiVarId, kept: &[u8], update: &[u8]) -> Result<Vec<u8>, Status> {
        require(self.inner.get_setup_mode(), Status::WRITE_PROTECTED)?;
        let (_, lists) = auth_to_esl(update).ok_or(Status::SECURITY_VIOLATION)?;
        let entries = signatures::count(&signatures::parse(lists).ok_or(Status::INVALID_PARAMETER)?);
        require(id != ids::PK || entries <= 1, Status::INVALID_PARAMETER)?;
        Ok([kept, &signatures::not_in(kept, lists).ok_or(Status::INVALID_PARAMETER)?].concat())
    }

    /// Writes a variable, or deletes it if it has no data, and keeps the quota and the state in step.
    fn replace(&mut self, new: EfiVar) -> Result<(), Status> {
        require(name::size(&new) + new.data().len() <= quota::MAX_VARIABLE, Status::INVALID_PARAMETER)?;
        let old = self.inner.get(&new).map(EfiVar::data).unwrap_or_default();
        if old == new.data() {
            return self.inner.policy_check(&new, false).map_err(status);
        }
        let freed = quota::cost(&new, old);
        let taken = quota::cost(&new, new.data());
        require(taken <= freed + self.space(new.attr())?.free, Status::OUT_OF_RESOURCES)?;
        self.put(&new)?;
        if self.phase == Phase::Runtime && &*new == ids::PK {
            // Nothing checked what is running now, so the variable must not say so before the next boot.
            let off = EfiVar::new_from_bool(ids::SECURE_BOOT.into(), EfiVarAttr::new_bs_rt(), false);
            // Only a policy of the firmware's could refuse it, and the key is enrolled either way.
            _ = self.inner.set(off);
        }
        if !new.attr().non_volatile() {
            self.used_volatile = self.used_volatile + taken - freed;
            return Ok(());
        }
        self.used_non_volatile = self.used_non_volatile + taken - freed;
        self.saved.remove(&new);
        if !new.data().is_empty() {
            self.saved.add(&new);
        }
        Ok(())
    }

    /// Hands a variable's whole value to the inner store, which checks the policies.
    fn put(&mut self, new: &EfiVar) -> Result<(), Status> {
        let result = if keys::is_key(new) {
            let update = esl_to_auth(&EfiTime::initial(), new.data());
            self.inner.set(EfiVar::new_with_vec(EfiVarId::clone(new), new.attr(), update))
        } else if new.data().is_empty() {
            // With the old value, or else a policy's least size would forbid the deletion.
            self.inner.get(new).cloned().and_then(|old| self.inner.delete(old))
        } else {
            self.inner.set(new.clone())
        };
        result.map_err(status)
    }

    /// edk2's RequestToLock.
    pub fn lock(&mut self, id: EfiVarId) -> Result<(), Status> {
        require(self.phase == Phase::Firmware, Status::ACCESS_DENIED)?;
        require(!id.name().is_empty(), Status::INVALID_PARAMETER)?;
        if !self.locks.contains(&id) {
            self.add_policy(name::size(&id), |inner| inner.lock(id.name(), id.guid()).map_err(status))?;
            self.locks.push(id);
        }
        Ok(())
    }

    /// Lets `add` register a policy of `size` bytes, if there is room.
    pub fn add_policy(
        &mut self,
        size: usize,
        add: impl FnOnce(&mut EfiVarStore) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let used = self.used_by_policies + quota::OVERHEAD + size;
        require(self.phase == Phase::Firmware, Status::WRITE_PROTECTED)?;
        require(used <= quota::POLICIES, Status::OUT_OF_RESOURCES)?;
        quota::check_heap(2 * size)?;
        add(&mut self.inner)?;
        self.used_by_policies = used;
        Ok(())
    }

    /// Refuses all further policies.
    pub fn close_policies(&mut self) {
        self.inner.policy_lock();
    }
}

/// Whether a variable of this name may have these attributes.
fn check_name(id: &EfiVarId, attributes: EfiVarAttr) -> Result<(), Status> {
    require(!keys::is_read_only(id), Status::WRITE_PROTECTED)?;
    require(!id.name().is_empty() && attributes.bootservice_access(), Status::INVALID_PARAMETER)?;
    if keys::is_key(id) {
        return require(attributes == keys::ATTRIBUTES, Status::INVALID_PARAMETER);
    }
    require(!attributes.auth_wr_access() && !attributes.time_auth_wr_access(), Status::UNSUPPORTED)?;
    require(attributes.into_bits() & !EfiVarAttr::new_nv_bs_rt().into_bits() == 0, Status::INVALID_PARAMETER)
}
