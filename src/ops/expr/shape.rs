//! Finds the rows and columns that an op's views agree on, or says how they do not.

use super::node::{Axis, Indexing};
use crate::base::error::{Error, Result};
use crate::graph::{Access, Formula, check_same_shape};

pub(super) struct Shape {
    /// `None` if all elements can be taken as one row.
    pub rows: Option<Formula>,
    pub columns: Formula,
}

const SPREADING: &str = ", one for each result of the reduction; to spread those over the elements, assign \
    them first, and use `single`, `each_row` or `each_column`";
const SPREADING_OR_LINES: &str = ", the result of the reduction; for one in each line, reduce \
    `per_row` or `per_column`; to spread it over the elements, assign it first, and use `single`";

fn ensure_count(view: &Access, what: &str, wanted: &Formula, hint: &str) -> Result<()> {
    let count = view.count();
    if count == *wanted {
        return Ok(());
    }
    let (first, second) = (
        format!("{what} of {} elements", count.describe()),
        format!("exactly {}{hint}", wanted.describe()),
    );
    Err(Error::shape_mismatch(first, second, count.varies() && wanted.varies()))
}

fn ensure_alike(model: &Access, view: &Access) -> Result<()> {
    let Err(error) = check_same_shape(model, view) else { return Ok(()) };
    let (ours, theirs) = (model.count().max(), view.count().max());
    if ours != theirs && ours.max(theirs).is_multiple_of(ours.min(theirs)) {
        let hint = "to repeat the smaller, use `single`, `each_row` or `each_column`";
        return Err(error.with_shape_note(hint));
    }
    Err(error)
}

/// The other side of a rectangle with `count` elements.
fn other_side(count: &Formula, side: &Formula) -> Result<Formula> {
    let other = match side.varies() {
        true => (count.max() / side.max().max(1)).into(),
        false => count.div_ceil(side.max().max(1)),
    };
    if other.mul(side) == *count {
        return Ok(other);
    }
    let hint = match (side.varies(), count.varies()) {
        (true, _) => "; if both sides vary, take a `region`",
        (false, true) => "; a size that varies must be a multiple in every run, such as `rows * n`",
        (false, false) => "",
    };
    let second = format!("whole lines of {}{hint}", side.describe());
    Err(Error::shape_mismatch(format!("{} elements", count.describe()), second, false))
}

impl Shape {
    /// `asks_for_rows` says that a step takes an element's row or column.
    pub fn of<'a>(
        views: impl Iterator<Item = (&'a Access, Indexing)> + Clone,
        axis: Option<Axis>,
        asks_for_rows: bool,
    ) -> Result<Self> {
        let with = |wanted| views.clone().filter(move |it| it.1 == wanted).map(|it| it.0);
        let (first, pitched) = (
            with(Indexing::Element).next(),
            with(Indexing::Element).find(|it| !it.is_contiguous()),
        );
        if let Some(model) = pitched.or(first) {
            with(Indexing::Element).try_for_each(|view| ensure_alike(model, view))?;
        }
        let side = |vector, of_lines| {
            with(vector)
                .next()
                .or(with(Indexing::Line).next().filter(|_| axis == Some(of_lines)))
                .map(Access::count)
        };
        let sides = (side(Indexing::Row, Axis::PerRow), side(Indexing::Column, Axis::PerColumn));
        let needs_rows = asks_for_rows || sides.0.is_some() || sides.1.is_some();
        let mut regions = with(Indexing::Element).filter(|it| needs_rows && it.rows() != 1.into());
        let (rows, columns) =
            match (pitched.or_else(|| regions.next()), first.map(Access::count), sides) {
                (Some(region), ..) => {
                    if let Some(other) = regions.find(|it| it.columns() != region.columns()) {
                        let [first, second] = [region, other]
                            .map(|it| format!("rows of {}", it.columns().describe()));
                        return Err(Error::shape_mismatch(first, second, false));
                    }
                    (Some(region.rows()), region.columns())
                }
                (None, _, (Some(rows), Some(columns))) => {
                    first.map_or(Ok(()), |view| {
                        ensure_count(view, "a view", &rows.mul(&columns), "")
                    })?;
                    (Some(rows), columns)
                }
                (None, Some(count), (Some(rows), None)) => {
                    (Some(rows.clone()), other_side(&count, &rows)?)
                }
                (None, Some(count), (None, Some(columns))) => {
                    (Some(other_side(&count, &columns)?), columns)
                }
                (None, Some(_), (None, None))
                    if asks_for_rows && !with(Indexing::Element).any(|it| it.is_region) =>
                {
                    return Err(Error::invalid(
                        "it takes an element's row or column, but no view says how long a row is; \
                         take a `region` of one, or use `index`",
                    ));
                }
                (None, Some(count), (None, None)) => (None, count),
                (None, None, _) => {
                    return Err(Error::invalid(
                        "no view says how many elements the expression has",
                    ));
                }
            };
        let shape = Self { rows, columns };
        for (view, indexing) in
            views.filter(|it| !matches!(it.1, Indexing::Element | Indexing::Packed))
        {
            let (what, wanted) = match indexing {
                Indexing::Column => ("a row", shape.columns.clone()),
                Indexing::Row => ("a column", shape.rows()),
                Indexing::Line => ("a result", shape.lines(axis.unwrap_or(Axis::Whole))),
                _ => ("a `single` view", 1.into()),
            };
            ensure_count(
                view,
                what,
                &wanted,
                match (indexing, axis) {
                    (Indexing::Line, Some(Axis::Whole)) => SPREADING_OR_LINES,
                    (Indexing::Line, _) => SPREADING,
                    _ => "",
                },
            )?;
            if !view.is_contiguous() {
                return Err(Error::invalid(format!(
                    "{what} must be contiguous here; copy it first"
                )));
            }
        }
        Ok(shape)
    }

    pub fn rows(&self) -> Formula {
        self.rows.clone().unwrap_or(1.into())
    }

    /// The most elements that it has in any run.
    pub fn max_count(&self) -> u64 {
        self.rows().max().saturating_mul(self.columns.max())
    }

    /// How many results a reduction has.
    pub fn lines(&self, axis: Axis) -> Formula {
        match axis {
            Axis::Whole => 1.into(),
            Axis::PerRow => self.rows(),
            Axis::PerColumn => self.columns.clone(),
        }
    }
}
