//! Short, distinct names for targets, from the names of their contexts.

use super::Candidate;

const LENGTH_LIMIT: usize = 50;

/// An EKS context is like `arn:aws:eks:REGION:ACCOUNT:cluster/NAME`. The file tells namesakes apart.
fn parts(candidate: &Candidate) -> (Vec<&str>, &str) {
    let mut parts: Vec<_> = candidate.context.split(['/', ':']).filter(|part| !part.is_empty()).collect();
    let last = candidate.context.rsplit('/').find(|part| !part.is_empty()).unwrap_or("target");
    parts.pop();
    parts.extend(candidate.file.as_deref().and_then(|file| file.file_stem()?.to_str()));
    (parts, last)
}

/// The telling end of the context's name. Where others end alike, what tells it from them follows, such as its region.
/// Names that differ only in case count as one, since each becomes a host name.
pub fn name_for(candidate: &Candidate, all: &[Candidate], taken: &[String]) -> String {
    let (own, last) = parts(candidate);
    let mut twins: Vec<_> = all.iter().filter(|it| *it != candidate).map(parts).filter(|it| it.1 == last).collect();
    let mut words = vec![last];
    for (place, part) in own.iter().enumerate() {
        let before = twins.len();
        twins.retain(|(other, _)| other.get(place) == Some(part));
        if twins.len() < before {
            words.push(part);
        }
    }
    let plain = |c: char| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' };
    let name: String = words.join("-").chars().map(plain).take(LENGTH_LIMIT).collect();
    let mut choices =
        std::iter::once(name.clone()).chain((2..=taken.len() + 1).map(|number| format!("{name}-{number}")));
    choices.find(|choice| !taken.iter().any(|it| it.eq_ignore_ascii_case(choice))).unwrap_or(name.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twins_are_named_by_what_tells_them_apart() {
        let named = [
            ("config", "arn:aws:eks:eu-west-1:111:cluster/prod", "prod-eu-west-1"),
            ("config", "arn:aws:eks:us-east-1:111:cluster/prod", "prod-us-east-1-111"),
            ("config", "arn:aws:eks:us-east-1:222:cluster/prod", "prod-us-east-1-222"),
            ("config", "arn:aws:eks:us-east-1:222:cluster/dev", "dev"),
            ("home.yaml", "default", "default-home"),
            ("office.yaml", "default", "default-office"),
            ("config", "admin@Lab", "admin-Lab"),
            ("config", "admin.lab", "admin-lab-2"),
        ];
        let all = named.map(|(file, context, _)| Candidate { file: Some(file.into()), context: context.into() });
        let mut taken = Vec::new();
        for candidate in &all {
            taken.push(name_for(candidate, &all, &taken));
        }
        assert_eq!(taken, named.map(|(_, _, name)| name));
    }
}
