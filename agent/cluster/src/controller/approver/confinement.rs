//! A binding that is added later can hand keylet's tokens to the stock approver. This watches for one.

use keylet_core::limits::controller;
use keylet_core::time::BootTime;
use keylet_kube::api::Client;
use keylet_kube::api::bootstrap_token::{NAMED_GROUP, RECOVERY_GROUP, Token};
use keylet_kube::clock::Clock;
use keylet_kube::yaml::Value;

use crate::controller::{Pass, Reconciler, Reflector, Session, Task, token_feed};
use crate::{AdminError, tokens};

const GROUPS: [&str; 2] = [NAMED_GROUP, RECOVERY_GROUP];

/// When each group is next due.
struct Confinement([BootTime; 2]);

pub fn start(session: &Session) -> Task<'_> {
    let digest = |secret: Value| {
        let token = Token::from_node(&secret);
        GROUPS.into_iter().find(|group| token.is_in(group)).map(Value::from)
    };
    session.run("approver", vec![token_feed(digest)], Box::new(Confinement(Default::default())))
}

impl Reconciler for Confinement {
    fn reconcile<'a>(
        &'a mut self,
        client: &'a mut Client,
        seen: &'a [Reflector],
        clock: &'a Clock,
    ) -> Pass<'a> {
        Box::pin(async move {
            for (group, due) in GROUPS.into_iter().zip(&mut self.0) {
                let (now, mut example) = (clock.now().boot, String::new());
                seen[0].each(&mut |name, own| {
                    if example.is_empty() && own.text() == Some(group) {
                        example += name.rsplit('-').next().unwrap_or_default();
                    }
                });
                if now >= *due && !example.is_empty() {
                    match tokens::ensure_confined(client, &example, group).await {
                        Err(AdminError::Other(problem)) => log::error!("UNSAFE: {problem}"),
                        checked => checked?,
                    }
                    *due = now + controller::CONFINEMENT_CHECK;
                }
            }
            Ok(Some(controller::SLEEP_MAX))
        })
    }
}
