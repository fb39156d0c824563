//! What a check found, in words.

use ckpt::{Checked, Finding, FindingKind, Pickles, Safety, Severity};

use super::units::{counted, listed};

/// A run that has diverged has NaN in a thousand tensors.
const MAX_OF_A_KIND: usize = 10;

/// `not sound, 2 errors, 1 warning`.
pub fn verdict(checked: &Checked, quick: bool) -> String {
    let total = |severity, noun| {
        let found = checked.findings.iter().filter(|finding| finding.severity == severity);
        Some(found.count()).filter(|count| *count > 0).map(|count| counted(count, noun))
    };
    let is_undecided = checked.findings.iter().any(|finding| finding.severity == Severity::Error)
        && (checked.findings.iter())
            .all(|it| it.severity < Severity::Error || it.kind == FindingKind::Unchecked);
    let verdict = match (checked.sound, quick) {
        (true, true) => "sound, by its headers",
        (true, false) => "sound",
        (false, _) if is_undecided => "could not be checked",
        (false, _) => "not sound",
    };
    listed([
        Some(verdict.to_owned()),
        total(Severity::Error, "error"),
        total(Severity::Warning, "warning"),
    ])
}

/// Keeps the first few findings of each kind, and says how many it dropped.
pub fn abridge(findings: &mut Vec<&Finding>) -> usize {
    let (all, mut kept) = (findings.len(), Vec::new());
    findings.retain(|finding| {
        let kind = (finding.kind, finding.severity);
        let has_room = kept.iter().filter(|other| **other == kind).count() < MAX_OF_A_KIND;
        kept.extend(has_room.then_some(kind));
        has_room
    });
    all - findings.len()
}

/// What the pickles would do, as labelled lines.
pub fn of_pickles(checked: &Checked, pickles: &Pickles) -> Vec<(&'static str, String)> {
    let verdict = match pickles.verdict {
        Safety::Inert => "only build data",
        Safety::Unsafe => "can run code",
        _ => "not shown to be safe",
    };
    let globals = counted(pickles.globals.len(), "global");
    let answer = match (&pickles.refusal, pickles.weights_only) {
        (Some(reason), _) => Some(format!("fails: {}", within(reason, checked))),
        (None, accepts) => accepts.map(|_| "works".to_owned()),
    };
    let mut lines = vec![("pickles", format!("{verdict}, with {globals}"))];
    lines.extend(answer.map(|answer| ("torch", format!("weights_only=True {answer}"))));
    lines
}

/// `message` without the checkpoint's own path at its start, which the heading has.
pub fn within<'a>(message: &'a str, checked: &Checked) -> &'a str {
    let rest = message.strip_prefix(checked.path.trim_end_matches('/'));
    let rest =
        rest.and_then(|rest| ["/: ", ": ", "/"].iter().find_map(|joint| rest.strip_prefix(joint)));
    rest.unwrap_or(message)
}
