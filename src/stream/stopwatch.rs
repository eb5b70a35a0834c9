//! Adds up stretches of a device's time.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::Stream;
use crate::backend::Timer;
use crate::base::error::{Error, ErrorKind, Result};
use crate::base::pending::Pending;
use crate::plan::duration;
use crate::runtime::reactor::Submission;

/// Times laps on the device, between two points of streams. No call blocks.
///
/// To time a run, start it [after](crate::Program::run_after) the stream, and have the stream
/// [wait for](Stream::wait_for) it.
///
/// ```
/// # let gpu = overlane::Executor::new()?;
/// # let (from, to) = (gpu.zeros::<u8>("from", 1 << 20).wait()?, gpu.zeros("to", 1 << 20).wait()?);
/// let (stream, mut watch) = (gpu.stream()?, overlane::Stopwatch::new());
/// for _ in 0..10 {
///     watch.start(&stream)?;
///     stream.copy(&from, &to)?;
///     watch.stop(&stream)?;
/// }
/// let laps = watch.laps().wait()?;
/// println!("{:?} each, {:?} bytes a second", laps.mean(), laps.rate(from.len() as f64));
/// # Ok::<(), overlane::Error>(())
/// ```
#[derive(Default)]
pub struct Stopwatch {
    started: Option<Point>,
    /// The start and the end of laps that are not yet in `laps`.
    unread: VecDeque<[Point; 2]>,
    laps: Laps,
}

/// What a [`Stopwatch`] has timed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Laps {
    /// All laps together.
    pub elapsed: Duration,
    /// How many there were.
    pub count: u64,
}

/// A moment on a stream. The timer can be read once the submission has finished.
#[derive(Clone)]
struct Point {
    timer: Arc<dyn Timer>,
    submission: Arc<Submission>,
}

impl Laps {
    /// The mean lap, if there was any.
    pub fn mean(&self) -> Option<Duration> {
        (self.count > 0).then(|| self.elapsed.div_f64(self.count as f64))
    }

    /// Items a second, given the items of each lap, if any time has passed.
    pub fn rate(&self, items_per_lap: f64) -> Option<f64> {
        (!self.elapsed.is_zero())
            .then(|| items_per_lap * self.count as f64 / self.elapsed.as_secs_f64())
    }

    fn with(self, [start, end]: &[Point; 2]) -> Result<Self> {
        start.submission.first_error.result().and(end.submission.first_error.result())?;
        let lap = duration(end.timer.micros_since(&*start.timer)?.max(0.0));
        Ok(Self { elapsed: self.elapsed + lap, count: self.count + 1 })
    }
}

impl Point {
    fn on(stream: &Stream) -> Result<Self> {
        stream.time().map(|(timer, submission)| Self { timer, submission })
    }
}

impl Stopwatch {
    /// A stopwatch with no laps.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts a lap when the stream's work so far has ended.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) if a lap is running. It also fails if `stream` takes
    /// no more work, or if an earlier lap has failed, until [`reset`](Self::reset).
    pub fn start(&mut self, stream: &Stream) -> Result<()> {
        if self.started.is_some() {
            return Err(Error::invalid("the stopwatch is running; stop it first"));
        }
        while let Some(lap) =
            self.unread.front().filter(|lap| lap.iter().all(|it| it.submission.is_finished()))
        {
            self.laps = self.laps.with(lap)?;
            self.unread.pop_front();
        }
        self.started = Some(Point::on(stream)?);
        Ok(())
    }

    /// Ends the lap when the stream's work so far has ended. It may be another stream of the same
    /// executor.
    ///
    /// # Errors
    /// [`Invalid`](crate::ErrorKind::Invalid) if no lap is running, and
    /// [`Foreign`](crate::ErrorKind::Foreign) for a stream of another executor. It also fails if
    /// `stream` takes no more work.
    pub fn stop(&mut self, stream: &Stream) -> Result<()> {
        let start = self
            .started
            .clone()
            .ok_or_else(|| Error::invalid("the stopwatch is not running; start it first"))?;
        let end = Point::on(stream)?;
        if !Arc::ptr_eq(&start.submission.reactor, &end.submission.reactor) {
            return Err(ErrorKind::Foreign { what: "stream", owner: "executor" }.into());
        }
        self.started = None;
        self.unread.push_back([start, end]);
        Ok(())
    }

    /// The laps that have been stopped, once the device has finished them.
    ///
    /// # Errors
    /// Fails if a lap could not be timed, as after a device fault.
    pub fn laps(&self) -> Pending<Laps> {
        let (mut laps, unread) = (self.laps, self.unread.clone());
        // A submission has only one future, so each point is awaited through a successor.
        let ends =
            Vec::from_iter(unread.iter().flatten().map(|point| point.submission.successor()));
        Pending::new(async move {
            for end in ends {
                end.ended().await?;
            }
            for lap in &unread {
                laps = laps.with(lap)?;
            }
            Ok(laps)
        })
    }

    /// Forgets all laps, a running one too.
    pub fn reset(&mut self) {
        *self = Self::new();
    }
}

impl fmt::Debug for Stopwatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stopwatch")
            .field("is_running", &self.started.is_some())
            .finish_non_exhaustive()
    }
}
