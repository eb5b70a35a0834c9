//! Picks the records to align from a FASTA file.

use std::path::Path;

use overlane::BoxError;

use crate::fasta::{self, Sequence};

/// How many of a file's names an error lists.
const MAX_LISTED: usize = 8;

/// Gives a sequence for each choice. A choice is a record's name or its whole title. Those that are
/// `None` take the other records in order, provided that none is then left over.
pub fn pick(path: &Path, choices: &[Option<&str>]) -> Result<Vec<Sequence>, BoxError> {
    let open_choices = choices.iter().filter(|choice| choice.is_none()).count();
    let is_chosen = |title: &str| choices.iter().flatten().any(|choice| is_called(title, choice));
    let (mut names, mut count, mut others) = (Vec::new(), 0, 0);
    let records = fasta::read(path, |title| {
        count += 1;
        if count <= MAX_LISTED {
            names.push(format!("{:?}", fasta::name(title)));
        }
        others += usize::from(!is_chosen(title));
        is_chosen(title) || others <= open_choices
    })?;
    let list = names.join(", ");
    let contents = match count {
        0 => return Err("it has no sequence".into()),
        1 => format!("it has only {list}"),
        2..=MAX_LISTED => format!("it has {list}"),
        _ => format!("it has {list} and {} more", count - MAX_LISTED),
    };

    let mut rest = records.iter().filter(|record| !is_chosen(&record.title));
    let mut picked = Vec::new();
    for choice in choices {
        let record = match choice {
            Some(choice) => {
                match Vec::from_iter(records.iter().filter(|it| is_called(&it.title, choice)))[..] {
                    [record] => Ok(record),
                    [] => Err(format!("no record is called {choice:?}; {contents}")),
                    [first, second, ..] => Err(format!(
                        "{choice:?} fits both {:?} and {:?}; give a whole title that is unique",
                        first.title, second.title
                    )),
                }
            }
            None => rest.next().ok_or_else(|| format!("two sequences are needed, and {contents}")),
        };
        picked.push(record?.clone());
    }
    if open_choices > 0 && others > open_choices {
        return Err(format!("{contents}; pick records with --first NAME and --second NAME").into());
    }
    Ok(picked)
}

fn is_called(title: &str, choice: &str) -> bool {
    // A name that was copied from the file may come with its `>`.
    let choice = choice.trim_start_matches('>').trim();
    choice == title || choice == fasta::name(title)
}
