//! The specs of the ValidatingAdmissionPolicies that deny a retired box's writes, and which names go in which.
//!
//! A CEL expression has room for 390 of the longest names, so there is a series of policies. The first,
//! `keylet-retired`, has one list and is exactly what keylet 0.1.0 writes. Names that do not fit there go to
//! `keylet-retired-2` and so on, which have several lists each, since every policy adds to the latency of every
//! write in the cluster. The length of a list does not: the API server compiles it to a hash set.
//!
//! A name never moves from one policy to another, so there is no moment in which it is in none.

use std::collections::BTreeSet;

use keylet_core::limits::retirement::{LIST_BYTES, POLICY_BYTES};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The name of the first policy and of its binding, with which those of the others start.
pub const FIRST: &str = "keylet-retired";

/// The start of every expression. It ends in a list of what ends in the name of the box that sent the request:
/// its user name, or for a component its group. It must not be able to fail, which would deny anybody's request.
const BOX_IDENTIFIERS: &str = "has(request.userInfo.username) && has(request.userInfo.groups) && \
    (['system:node:', 'keylet:device:', 'keylet:app:'].exists(p, request.userInfo.username.startsWith(p)) \
    ? [request.userInfo.username] : request.userInfo.groups.filter(g, g.startsWith('keylet:component:'))) ";
/// What stands before the list of names in an expression.
const LIST_START: &str = " in [";

/// The names that one policy denies.
pub type Names = BTreeSet<String>;

/// The `spec` of a policy as it is written.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicySpec {
    failure_policy: &'static str,
    match_constraints: MatchConstraints,
    match_conditions: [MatchCondition; 1],
    validations: Vec<Validation>,
}

/// The `spec` of a policy that the cluster has.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StoredSpec {
    match_constraints: Value,
    match_conditions: Vec<StoredExpression>,
    validations: Vec<StoredExpression>,
}

#[derive(Deserialize)]
struct StoredExpression {
    expression: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MatchConstraints {
    resource_rules: [ResourceRule; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ResourceRule {
    api_groups: [&'static str; 1],
    api_versions: [&'static str; 1],
    operations: [&'static str; 1],
    resources: [&'static str; 1],
}

#[derive(Serialize)]
struct MatchCondition {
    name: &'static str,
    expression: String,
}

#[derive(Serialize)]
struct Validation {
    expression: String,
    reason: &'static str,
    message: &'static str,
}

/// The name of the policy at `index` in the series, and of its binding.
pub fn policy_name(index: usize) -> String {
    if index == 0 { FIRST.to_owned() } else { format!("{FIRST}-{}", index + 1) }
}

/// Puts each of `names` that is in no policy yet into the first that has room, or else into a new one.
pub fn place<'a>(policies: &mut Vec<Names>, names: impl IntoIterator<Item = &'a str>) {
    let mut sizes: Vec<usize> = policies.iter().map(|names| names.iter().map(|it| size(it)).sum()).collect();
    for name in names {
        if policies.iter().any(|policy| policy.contains(name)) {
            continue;
        }
        let has_room =
            |index: &usize| sizes[*index] + size(name) <= if *index == 0 { LIST_BYTES } else { POLICY_BYTES };
        let index = (0..sizes.len()).find(has_room).unwrap_or(sizes.len());
        if index == sizes.len() {
            sizes.push(0);
            policies.push(Names::new());
        }
        sizes[index] += size(name);
        policies[index].insert(name.to_owned());
    }
}

impl PolicySpec {
    /// The policy at `index` in the series, which denies any write by one of these boxes.
    pub fn denying(index: usize, names: &Names) -> Self {
        let (condition, expression, validations) = if index == 0 {
            ("retired", is_one_of(names.iter()), vec!["false".to_owned()])
        } else {
            let validations =
                lists(names).into_iter().map(|list| format!("!({})", is_one_of(list.into_iter())));
            ("box", format!("{BOX_IDENTIFIERS}.size() > 0"), validations.collect())
        };
        let any_write =
            ResourceRule { api_groups: ["*"], api_versions: ["*"], operations: ["*"], resources: ["*/*"] };
        let validation =
            |expression| Validation { expression, reason: "Forbidden", message: "this box has been retired" };
        Self {
            failure_policy: "Fail",
            match_constraints: MatchConstraints { resource_rules: [any_write] },
            match_conditions: [MatchCondition { name: condition, expression }],
            validations: validations.into_iter().map(validation).collect(),
        }
    }
}

impl StoredSpec {
    /// Whether its constraints are as keylet writes them, with the server's defaults.
    ///
    /// They are compared whole, so that a kind of exemption that keylet does not know is noticed too.
    pub fn matches_every_write(&self) -> bool {
        self.match_constraints
            == json!({
                "matchPolicy": "Equivalent",
                "namespaceSelector": {},
                "objectSelector": {},
                "resourceRules":
                    [{"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*/*"], "scope": "*"}],
            })
    }

    /// The names in its lists.
    pub fn names(&self) -> Names {
        let expressions = self.match_conditions.iter().chain(&self.validations);
        let lists = expressions.filter_map(|it| it.expression.split_once(LIST_START)?.1.split_once(']'));
        lists.flat_map(|(list, _)| list.split('\'').skip(1).step_by(2)).map(str::to_owned).collect()
    }
}

/// What a name takes in a list, with its quotes and its comma.
fn size(name: &str) -> usize {
    name.len() + "'',".len()
}

/// Splits `names` into lists that each fit in an expression. There is at least one, as a policy needs.
fn lists(names: &Names) -> Vec<Vec<&String>> {
    let (mut lists, mut list, mut bytes) = (Vec::new(), Vec::new(), 0);
    for name in names {
        if bytes + size(name) > LIST_BYTES {
            lists.push(std::mem::take(&mut list));
            bytes = 0;
        }
        bytes += size(name);
        list.push(name);
    }
    lists.push(list);
    lists
}

/// An expression that is true if the request comes from one of these boxes, or from one of its apps.
fn is_one_of<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let names = names.map(|name| format!("'{name}'")).collect::<Vec<_>>().join(",");
    format!("{BOX_IDENTIFIERS}.exists(n, n.substring(n.lastIndexOf(':') + 1){LIST_START}{names}])")
}

#[cfg(test)]
mod tests {
    use keylet_kube::json;

    use super::*;

    fn placed(names: &[String]) -> Vec<Names> {
        let mut policies = Vec::new();
        place(&mut policies, names.iter().map(String::as_str));
        policies
    }

    #[test]
    fn the_first_policy_is_what_the_first_release_wrote() {
        let spec = PolicySpec::denying(0, &["a".to_owned(), "b".to_owned()].into());
        let released = "has(request.userInfo.username) && has(request.userInfo.groups) && \
            (['system:node:', 'keylet:device:', 'keylet:app:'].exists(p, request.userInfo.username.startsWith(p)) \
            ? [request.userInfo.username] : request.userInfo.groups.filter(g, g.startsWith('keylet:component:'))) \
            .exists(n, n.substring(n.lastIndexOf(':') + 1) in ['a','b'])";
        assert_eq!(spec.match_conditions[0].expression, released);
    }

    #[test]
    fn any_number_of_names_fits_the_limits_of_cel_and_etcd_and_is_read_back() {
        for (length, policy_count) in [(5, 2), (20, 2), (253, 7)] {
            let names: Vec<_> = (0..20_000).map(|number| format!("{number:0length$}")).collect();
            let (policies, mut read) = (placed(&names), Vec::new());
            assert_eq!(policies.len(), policy_count);
            for (index, policy) in policies.iter().enumerate() {
                let text = json::to_string(&PolicySpec::denying(index, policy));
                let stored: StoredSpec = json::from_bytes(text.as_bytes()).unwrap();
                let mut expressions = stored.match_conditions.iter().chain(&stored.validations);
                assert!(text.len() < 1 << 20 && expressions.all(|it| it.expression.len() < 100_000));
                read.extend(stored.names());
            }
            assert_eq!(read, names);
        }
    }

    #[test]
    fn a_name_stays_where_it_is_and_a_new_one_takes_the_first_room() {
        let names: Vec<_> = (0..400).map(|number| format!("{number:0253}")).collect();
        let mut policies = placed(&names);
        let second = policies[1].clone();
        policies[0].remove(&names[0]);

        place(&mut policies, [names[399].as_str(), "new"]);

        assert!(policies[0].contains("new") && !policies[0].contains(&names[399]));
        assert_eq!(policies[1], second);
    }
}
