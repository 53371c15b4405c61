//! A core that may go away to compute: when it sets a timer for its progress thread, and what that then does.
//!
//! An operation that returns with something long in flight sets a timer. A core that is still there
//! puts it off or stops it, so the thread wakes only for one that has gone. Each of those steps is a
//! system call, which short messages never cause. At other times, the same timer is the [`watchdog`].

use std::time::Duration;

use super::engine::Extras;
use super::thread::{IS_TIMER_OFF, ThreadPass};
use super::watchdog;
use super::worker::Worker;
use crate::counters::Counter;
use crate::time::{MICROSECOND, MILLISECOND, Nanos, Time};

/// The thread steps in after so long, and the time that it takes to wake.
const DELAY: Nanos = 170 * MICROSECOND;
/// The timer is put off once it has less than this to run. A pass can take nearly as long.
const MARGIN: Nanos = 80 * MICROSECOND;
/// A core that has put the timer off so many times in a row from its idle loop is most likely staying there.
/// It then sets it for so many times as long, which spares a service's bulk a tenth of its time.
const IDLE_LOOP: u8 = 8;
/// A receive with room for a long message may well get a short one. It sets the timer only so many
/// times after the last long message.
const UNCERTAIN_TIMERS: u8 = 8;
/// A core without a progress thread looks for rare events so often.
const EVENTS_EVERY: Nanos = MILLISECOND;

#[derive(Default)]
pub(crate) struct Asynchronous {
    /// The program has posted a receive with room for a long message; has started a long collective.
    expects_message: bool,
    expects_collective: bool,
    /// The timer is set, and runs out at `due`.
    is_set: bool,
    due: Time,
    uncertain_timers: u8,
    idle_timers: u8,
    long_receives: u32,
    /// The thread has armed the transports, and the core has not made a pass since.
    is_armed: bool,
    /// When to look for rare events, if there is no progress thread.
    pub(super) next_events: Option<Time>,
}

impl Worker {
    pub fn go_without_thread(&mut self) {
        self.asynchronous.next_events = Some(Time::default());
        self.watchdog.disable();
        self.engine.transport.never_hold_back();
    }

    /// Follows the start of a receive that has room for a long message.
    #[inline]
    pub fn expect_long_message(&mut self) {
        self.asynchronous.expects_message = true;
        if !self.asynchronous.is_set {
            self.set_timer(false);
        }
    }

    /// Comes before a long collective is launched.
    pub fn expect_long_collective(&mut self) {
        self.asynchronous.expects_collective = true;
    }

    /// Comes last in any operation that may have started or ended something long.
    #[inline(always)]
    pub fn before_return(&mut self) {
        self.before_return_from(false);
    }

    /// The same, for what may be a pass of the program's idle loop.
    #[inline(always)]
    pub fn before_return_from(&mut self, is_idle_loop: bool) {
        let Asynchronous { expects_message, expects_collective, is_set, .. } = self.asynchronous;
        if expects_message
            | expects_collective
            | is_set
            | (self.engine.transfers.long > 0)
            | self.engine.transport.is_holding_back()
        {
            self.set_timer(is_idle_loop);
        }
    }

    /// Whether something long is in flight, and whether a receive may be about to start that.
    fn needs_progress(&mut self) -> [bool; 2] {
        let (asynchronous, engine) = (&mut self.asynchronous, &self.engine);
        asynchronous.expects_message &= engine.messages.has_posted();
        asynchronous.expects_collective &= !engine.collectives.is_finished();
        let is_sure = engine.transfers.long > 0
            || asynchronous.expects_collective
            || engine.transport.is_holding_back();
        [is_sure, asynchronous.expects_message]
    }

    #[inline(never)]
    fn set_timer(&mut self, is_idle_loop: bool) {
        let ([is_sure, may_be], long_receives) =
            (self.needs_progress(), self.engine.transfers.long_receives);
        if std::mem::replace(&mut self.asynchronous.long_receives, long_receives) != long_receives {
            self.asynchronous.uncertain_timers = 0;
        }
        if self.asynchronous.next_events.is_some()
            || !(is_sure || (may_be && self.asynchronous.uncertain_timers < UNCERTAIN_TIMERS))
        {
            return self.return_to_watchdog();
        }
        self.read_clock();
        let Asynchronous { is_set, due, idle_timers, uncertain_timers, .. } =
            &mut self.asynchronous;
        let is_too_late = !is_idle_loop && std::mem::take(idle_timers) >= IDLE_LOOP;
        if !*is_set || is_too_late || self.now + MARGIN >= *due {
            *uncertain_timers += u8::from(!is_sure);
            *idle_timers = if is_idle_loop { idle_timers.saturating_add(1) } else { 0 };
            let delay =
                if *idle_timers >= IDLE_LOOP { Nanos::from(IDLE_LOOP) * DELAY } else { DELAY };
            (*is_set, *due) = (true, self.now + delay);
            self.signals.set_timer(Duration::from_nanos(delay), true);
        }
    }

    fn return_to_watchdog(&mut self) {
        if std::mem::take(&mut self.asynchronous.is_set) {
            self.signals.set_timer(watchdog::TIMEOUT, false);
        }
    }

    /// Comes before each pass of a wait, during which the thread is not needed.
    #[inline(always)]
    pub fn while_waiting(&mut self) {
        if self.asynchronous.is_set {
            self.read_clock();
            if self.now + MARGIN >= self.asynchronous.due {
                self.return_to_watchdog();
            }
        }
    }

    /// Whether a core without a progress thread should look for rare events now.
    #[cold]
    pub(super) fn are_events_due(&mut self) -> bool {
        let is_due = self.asynchronous.next_events.is_some_and(|next| self.now >= next);
        if is_due {
            self.asynchronous.next_events = Some(self.now + EVENTS_EVERY);
        }
        is_due
    }

    #[inline(always)]
    pub fn is_timer_off(&self) -> bool {
        self.signals.flags() & IS_TIMER_OFF != 0
    }

    /// Follows a pass of the core's if the watchdog is due, has run out or is stopped.
    #[cold]
    pub(super) fn renew_watchdog(&mut self) {
        let was_away = std::mem::take(&mut self.asynchronous.is_armed);
        if was_away {
            self.engine.transport.arrivals().for_each(|arrivals| self.signals.unwatch(arrivals));
            // A core that may sleep arms and disarms them itself.
            if self.wait_set.is_none() {
                self.engine.transport.disarm();
            }
        }
        self.watchdog.note_traffic(was_away);
        if self.watchdog.is_idle() {
            return self.end_fast_path();
        }
        self.read_clock();
        self.asynchronous.is_set &= !self.is_timer_off();
        self.watchdog.note_traffic(self.asynchronous.is_set);
        if !self.watchdog.renew(self.now) {
            self.signals.stop_timer();
            self.end_fast_path();
        } else if !self.asynchronous.is_set {
            self.signals.restart_watchdog(watchdog::TIMEOUT);
        }
    }

    /// One pass by the progress thread. If that finds nothing, it arms the transports if it `must_arm`
    /// or something long is in flight, or memory is exposed.
    #[cold]
    pub fn pass_for_core(&mut self, must_arm: bool) -> ThreadPass {
        let mut outcome = ThreadPass::Worked;
        if self.pass_on_thread() == 0 {
            let is_needed = self.needs_progress().contains(&true) || self.engine.rma.has_regions();
            let is_urgent = is_needed && self.signals.has_timer();
            outcome = if (must_arm || is_urgent) && !self.engine.is_held_up() {
                self.arm_for_thread(is_urgent)
            } else {
                ThreadPass::Idle
            };
        }
        self.answer_monitor(true);
        self.end_fast_path();
        // The program may be asleep on the descriptor, which no longer shows what this has taken.
        if outcome == ThreadPass::Worked {
            self.has_activity = true;
            self.watchdog.note_traffic(true);
            self.wait_set.iter().for_each(|set| set.call());
        } else if self.thread.take_if(|thread| thread.has_ended()).is_some() {
            super::closing::close_forgotten(self);
        }
        outcome
    }

    fn pass_on_thread(&mut self) -> usize {
        self.counters.bump(Counter::HousekeepingTurns);
        self.engine.collectives.on_progress_thread = true;
        self.read_clock();
        let work = self.run_engine(
            Extras { has_events: self.signals.take_event_flag(), takes_staged: true },
            None,
        );
        self.engine.collectives.on_progress_thread = false;
        work
    }

    fn arm_for_thread(&mut self, is_urgent: bool) -> ThreadPass {
        self.asynchronous.is_armed = true;
        // Within the hand-over, so that the core sees it with its next pass.
        self.signals.raise(IS_TIMER_OFF);
        let is_armed = self.engine.transport.arm();
        match self.pass_on_thread() {
            0 if is_armed
                && !self.engine.is_held_up()
                && self.engine.transport.arrivals().all(|it| self.signals.watch_once(it)) =>
            {
                ThreadPass::Armed { next_timer: self.until_next_timer(), is_urgent }
            }
            0 => ThreadPass::Idle,
            _ => ThreadPass::Worked,
        }
    }
}
