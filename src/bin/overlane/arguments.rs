//! The tool's commands and flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Args, Parser, value_parser};
use overlane::{Bytes, Device, PlanOptions};

const EXAMPLE: &str = concat!(
    "A graph file is JSON. Each op follows the earlier ops whose reads and writes conflict with \
     its own:\n\n",
    include_str!("example.json")
);

/// Plans and rehearses graphs of GPU work, and opens their profiles.
#[derive(Parser)]
#[command(name = "overlane", version, after_help = EXAMPLE)]
pub enum Command {
    /// List the GPUs, the driver, and which NVIDIA libraries are found
    Devices,
    /// Plan a graph file: its lanes, waits and peak memory. Needs no GPU
    #[command(after_help = EXAMPLE)]
    Plan {
        #[command(flatten)]
        planning: Planning,
        /// How many devices to spread it over, from 1 to 64. Lanes and the budget count for each
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=64))]
        devices: u8,
        /// Copy between the devices through pinned memory, as cards with no peer access do
        #[arg(long)]
        no_peer_to_peer: bool,
    },
    /// Run a graph file's plan with stand-ins for its ops, and print a digest of the outputs
    #[command(after_help = EXAMPLE)]
    Rehearse {
        #[command(flatten)]
        planning: Planning,
        /// cpu, cuda, cuda:N or auto [default: $OVERLANE_DEVICE, or else auto]
        #[arg(long)]
        device: Option<Device>,
    },
    /// Print the summary of a saved .profile, and write it as a page, a trace or a picture
    Profile {
        /// A .profile file, or - for standard input
        file: PathBuf,
        /// Write the timeline as .html, .json (Perfetto) or .svg. May be repeated
        #[arg(long = "out", value_name = "OUT", value_parser = PathBufValueParser::new().try_map(export))]
        exports: Vec<PathBuf>,
    },
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Planning {
    /// A graph file, or - for standard input
    pub file: PathBuf,
    /// The most lanes to use, from 1 to 64 [default: 8]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=64))]
    lanes: Option<u8>,
    /// The most device memory to use, such as 8GiB, 1.5G (powers of 1024) or 8GB (of 1000)
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    budget: Option<Bytes>,
    /// How long to search for a better plan. The same effort gives the same plan
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    effort: Option<Duration>,
    /// Print the plan as JSON
    #[arg(long, conflicts_with = "dot")]
    pub json: bool,
    /// Print the plan for Graphviz, with the ops coloured by lane
    #[arg(long)]
    pub dot: bool,
    /// Write the timeline, predicted or measured: .html, .json (Perfetto), .svg or .profile
    #[arg(long, value_name = "OUT")]
    pub profile: Option<PathBuf>,
}

impl Planning {
    pub fn options(&self) -> PlanOptions {
        let mut options = PlanOptions::new();
        if let Some(lanes) = self.lanes {
            options = options.lanes(lanes.into());
        }
        if let Some(budget) = self.budget {
            options = options.budget(budget);
        }
        if let Some(effort) = self.effort {
            options = options.effort(effort);
        }
        options
    }
}

/// Refuses `.profile` too. Saving replaces only a file of the same format, so no name or link can
/// then get the input overwritten.
fn export(path: PathBuf) -> Result<PathBuf, &'static str> {
    let extension = path.extension().unwrap_or_default();
    let is_export = ["html", "json", "svg"].iter().any(|it| extension.eq_ignore_ascii_case(it));
    is_export.then_some(path).ok_or("end the name in .html, .json or .svg")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).trim().parse().ok();
    let seconds = seconds.filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("use seconds from 0 to 86400, such as 0.5")
}
