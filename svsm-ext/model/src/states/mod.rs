//! Visits every state of a small machine with `stateright`, on the real `svsm-ext`.
//!
//! A state is the hardware, the SVSM's own memory, and perhaps a call that is paused at a *gap*: just before an
//! operation that a move could affect. At a gap any number of moves may happen, in any order.
//!
//! A paused call cannot be copied, so it is played again from its start, with the hardware replaced where moves changed
//! it. Two paused calls are the same if they began with the same SVSM and have learnt the same from their platform.

mod moves;
mod scenarios;

pub use scenarios::Scenario;

use crate::hardware::Fingerprinter;
use crate::{Answer, Event, Hardware, L1, Operation, Party, Refusal, Rule, Vm, frame};
use rand_chacha::ChaCha8Rng;
use rand_core::SeedableRng;
use stateright::{Checker, HasDiscoveries, Model, Property};
use std::cell::Cell;
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use svsm_ext::Snapshot;

/// Something that L1, a guest or the host does.
#[derive(Clone, Copy)]
struct Deed {
    name: &'static str,
    run: fn(L1<'_>) -> Result<(), Refusal>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    /// L1 begins this call.
    Call(usize),
    Move(usize),
    /// L1 makes this whole call on its second CPU.
    Beside(usize),
    /// The SVSM goes on to its next gap, or to the end of the call.
    Resume(Answer),
}

#[derive(Clone)]
enum Change {
    Hardware(Arc<Hardware>),
    Beside(usize),
    Answer(Answer),
}

/// A call, and what happened at its gaps, by their numbers.
#[derive(Clone)]
struct Play {
    start: Arc<Hardware>,
    call: usize,
    changes: Vec<(usize, Change)>,
}

impl Play {
    fn calls_beside(&self) -> usize {
        self.changes.iter().filter(|(_, change)| matches!(change, Change::Beside(_))).count()
    }
}

#[derive(Clone)]
struct Pause {
    play: Play,
    gap: usize,
    before: Operation,
}

#[derive(Clone)]
struct State {
    hardware: Arc<Hardware>,
    /// As it was when the paused call began.
    svsm: Arc<Snapshot>,
    pause: Option<Pause>,
    breach: Option<Arc<str>>,
    fingerprint: u64,
}

impl Hash for State {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.fingerprint, &self.breach).hash(hasher);
    }
}

impl PartialEq for State {
    fn eq(&self, other: &Self) -> bool {
        (self.fingerprint, &self.breach) == (other.fingerprint, &other.breach)
    }
}

struct Check {
    scenario: Scenario,
    /// Each state is loaded into it in turn.
    vm: Vm,
    first: Arc<Hardware>,
    svsm: Arc<Snapshot>,
    fingerprinter: Fingerprinter,
    succeeded: Mutex<BTreeSet<&'static str>>,
}

/// What a search of all states found.
#[derive(Debug)]
pub struct Verdict {
    /// Those that differ.
    pub states: usize,
    /// Calls of the scenario that succeed in no state. Any means that it covers less than it should.
    pub idle_calls: Vec<&'static str>,
    /// A shortest way to break a rule. Its last line names that.
    pub counter_example: Option<String>,
}

/// Visits every state of the scenario, or stops at the first that breaks a rule.
pub fn check(scenario: Scenario) -> Verdict {
    let started = refereed(|| {
        let vm = Vm::boot(scenario.options.clone());
        (scenario.prelude)(vm.cpu(0)).unwrap();
        vm
    });
    let vm = match started {
        Ok(vm) => vm,
        Err(breach) => {
            let steps = format!("the machine boots, and goes to its first state\n{breach}");
            return Verdict { states: 0, idle_calls: vec![], counter_example: Some(steps) };
        }
    };
    let fingerprinter = Fingerprinter::new(&vm.hardware());
    fingerprinter.tidy(&mut vm.hardware(), Vm::FREE);
    let first = Arc::new(vm.hardware().clone());
    let svsm = Arc::new(vm.svsm.get().unwrap().snapshot());
    let model = Check { scenario, vm, first, svsm, fingerprinter, succeeded: Mutex::default() };
    let checker = model.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();

    let model = checker.model();
    let counter_example = checker.discoveries().into_values().next().and_then(|path| {
        let breach = path.last_state().breach.clone()?;
        let steps =
            path.into_vec().into_iter().filter_map(|(state, action)| Some(model.describe(&state, action?)));
        Some(steps.chain([breach.to_string()]).collect::<Vec<_>>().join("\n"))
    });
    let succeeded = model.succeeded.lock().unwrap();
    let calls = model.scenario.calls.iter().chain(&model.scenario.beside).map(|call| call.name);
    let idle_calls = calls.filter(|name| !succeeded.contains(name)).collect();
    Verdict { states: checker.unique_state_count(), idle_calls, counter_example }
}

/// The error is a breach, which starts with the name of its rule.
fn refereed<T>(action: impl FnOnce() -> T) -> Result<T, Arc<str>> {
    catch_unwind(AssertUnwindSafe(action)).map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        let message = message.unwrap_or_default();
        let rule = Rule::of_panic(message);
        if message.starts_with(rule.name()) { message.into() } else { format!("{rule}: {message}").into() }
    })
}

impl Check {
    fn describe(&self, state: &State, action: Action) -> String {
        match (action, &state.pause) {
            (Action::Call(call), _) => self.scenario.calls[call].name.into(),
            (Action::Move(index), _) => format!("  {}", self.scenario.moves[index].name),
            (Action::Beside(call), _) => format!("  on the other CPU, {}", self.scenario.beside[call].name),
            (Action::Resume(Answer::Obey), Some(pause)) => format!("    {:?}", pause.before),
            (Action::Resume(answer), _) => format!("    the host's answer is {answer:?}"),
        }
    }

    fn state(&self, hardware: Hardware, svsm: Arc<Snapshot>, pause: Option<Pause>) -> State {
        let position = pause.as_ref().map(|pause| (pause.play.call, pause.gap, pause.play.calls_beside()));
        let fingerprint = Fingerprinter::hash((self.fingerprinter.of(&hardware), &svsm, position));
        State { hardware: Arc::new(hardware), svsm, pause, breach: None, fingerprint }
    }

    /// The next state is loaded in its place.
    fn take_hardware(&self) -> Hardware {
        std::mem::replace(&mut self.vm.hardware(), Hardware::new(0, 0..0))
    }

    fn perform(&self, deed: Deed, l1: L1<'_>) {
        if (deed.run)(l1).is_ok() {
            self.succeeded.lock().unwrap().insert(deed.name);
        }
    }

    /// Operations on other pages commute with every move. The stop of a guest's vCPU does not: it ends that guest's moves.
    fn is_gap(&self, operation: Operation, page: u64) -> bool {
        let is_guests =
            || self.vm.hardware().vmsa_at(frame(page)).is_some_and(|(_, owner)| owner != Party::L1);
        match operation {
            Operation::Flush | Operation::AskHost | Operation::RunGuest => true,
            Operation::CreateAp => self.scenario.has_planes,
            Operation::ClearSvme | Operation::SetSvme if is_guests() => true,
            _ => self.scenario.pages.contains(&page),
        }
    }

    /// Plays a call, and returns the state at the gap `stop`, or at its end if it has no such gap.
    fn play(&self, svsm: &Arc<Snapshot>, play: Play, stop: usize) -> State {
        self.vm.svsm.get().unwrap().restore(svsm);
        self.vm.hardware().clone_from(&play.start);
        *self.vm.random.lock().unwrap() = ChaCha8Rng::seed_from_u64(0);
        let gaps = Cell::new(0);
        let paused = Cell::new(None);
        let hook = |event: Event<'_>| {
            let Event::Before(operation, page) = event else { return };
            if gaps.get() > stop || !self.is_gap(operation, page) {
                return;
            }
            let gap = gaps.replace(gaps.get() + 1);
            for (_, change) in play.changes.iter().filter(|(at, _)| *at == gap) {
                match change {
                    Change::Hardware(hardware) => self.vm.hardware().clone_from(hardware),
                    Change::Beside(call) => {
                        self.vm.hardware().transcribe((gap, call));
                        self.perform(self.scenario.beside[*call], self.vm.cpu(1));
                    }
                    Change::Answer(answer) => self.vm.hardware().next_answer = *answer,
                }
            }
            if gap == stop {
                paused.set(Some((self.vm.hardware().clone(), operation)));
            }
        };
        self.perform(self.scenario.calls[play.call], self.vm.cpu(0).with(&hook));
        if let Some((hardware, before)) = paused.take() {
            return self.state(hardware, svsm.clone(), Some(Pause { play, gap: stop, before }));
        }
        let mut hardware = self.take_hardware();
        self.fingerprinter.tidy(&mut hardware, Vm::FREE);
        self.state(hardware, Arc::new(self.vm.svsm.get().unwrap().snapshot()), None)
    }

    fn make_move(&self, state: &State, deed: Deed) -> Option<State> {
        self.vm.hardware().clone_from(&state.hardware);
        (deed.run)(self.vm.cpu(0)).ok()?;
        let hardware = self.take_hardware();
        hardware.check();
        let mut next = self.state(hardware, state.svsm.clone(), state.pause.clone());
        if let Some(Pause { play, gap, .. }) = &mut next.pause {
            play.changes.pop_if(|(at, change)| at == gap && matches!(change, Change::Hardware(_)));
            play.changes.push((*gap, Change::Hardware(next.hardware.clone())));
        }
        Some(next)
    }

    fn follow(&self, state: &State, action: Action) -> Option<State> {
        let resume = |change, gaps: usize| {
            let Pause { mut play, gap, .. } = state.pause.clone()?;
            play.changes.push((gap, change));
            Some(self.play(&state.svsm, play, gap + gaps))
        };
        match action {
            Action::Call(call) => {
                Some(self.play(&state.svsm, Play { start: state.hardware.clone(), call, changes: vec![] }, 0))
            }
            Action::Move(index) => self.make_move(state, self.scenario.moves[index]),
            Action::Beside(call) => resume(Change::Beside(call), 0),
            Action::Resume(answer) => resume(Change::Answer(answer), 1),
        }
    }
}

fn holds<const INDEX: usize>() -> Property<Check> {
    Property::always(Rule::ALL[INDEX].name(), |_, state: &State| {
        state.breach.as_ref().is_none_or(|breach| Rule::of_panic(breach) != Rule::ALL[INDEX])
    })
}

impl Model for Check {
    type State = State;
    type Action = Action;

    fn init_states(&self) -> Vec<State> {
        vec![self.state(Hardware::clone(&self.first), self.svsm.clone(), None)]
    }

    fn actions(&self, state: &State, actions: &mut Vec<Action>) {
        if state.breach.is_some() {
            return;
        }
        let scenario = &self.scenario;
        actions.extend((0..scenario.moves.len()).map(Action::Move));
        let Some(pause) = &state.pause else {
            return actions.extend((0..scenario.calls.len()).map(Action::Call));
        };
        actions.push(Action::Resume(Answer::Obey));
        if pause.before == Operation::AskHost {
            actions.extend(Answer::DISHONEST.map(Action::Resume));
        } else if pause.before.is_request() && scenario.has_planes {
            // These requests have no halves.
            actions.extend([Answer::Refuse, Answer::Pretend, Answer::Deny].map(Action::Resume));
        }
        if pause.before.is_unlocked() && pause.play.calls_beside() == 0 {
            actions.extend((0..scenario.beside.len()).map(Action::Beside));
        }
    }

    fn next_state(&self, state: &State, action: Action) -> Option<State> {
        refereed(|| self.follow(state, action))
            .unwrap_or_else(|breach| Some(State { breach: Some(breach), ..state.clone() }))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let properties: [_; Rule::ALL.len()] = [
            holds::<0>(),
            holds::<1>(),
            holds::<2>(),
            holds::<3>(),
            holds::<4>(),
            holds::<5>(),
            holds::<6>(),
            holds::<7>(),
            holds::<8>(),
            holds::<9>(),
            holds::<10>(),
        ];
        properties.into()
    }
}
