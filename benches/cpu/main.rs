//! What building, planning and submitting cost on the host, with no GPU. It prints a JSON line for
//! each case.
//!
//! Given folders, it measures the plans for the instances in them instead: see `instances`.

mod host;
mod instances;
mod scaling;
#[path = "../../tests/support/shapes.rs"]
mod shapes;

use overlane::BoxError;

type Outcome<T = ()> = Result<T, BoxError>;

fn main() -> Outcome {
    if let Ok(case) = std::env::var(scaling::CASE) {
        return scaling::measure_one(&case);
    }
    let folders = Vec::from_iter(std::env::args().skip(1).filter(|it| !it.starts_with("--")));
    match folders.is_empty() {
        true => host::measure().and_then(|()| scaling::measure()),
        false => folders.iter().try_for_each(|folder| instances::measure(folder.as_ref())),
    }
}
