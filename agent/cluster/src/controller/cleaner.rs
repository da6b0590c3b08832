//! `tokencleaner`: deletes each token when it expires.

use keylet_kube::api::bootstrap_token::Token;
use keylet_kube::api::{Client, object};
use keylet_kube::clock::Clock;
use keylet_kube::text::percent_encode;
use keylet_kube::yaml::Value;

use super::{Pass, Reconciler, Reflector, Session, Task, token_feed};

struct Cleaner;

pub fn start(session: &Session) -> Task<'_> {
    session.run("tokencleaner", vec![token_feed(digest)], Box::new(Cleaner))
}

fn digest(secret: Value) -> Option<Value> {
    let version = object::metadata(&secret, "resourceVersion").into();
    Some(Value::map([("end", Token::from_node(&secret).expires?.into()), ("version", version)]))
}

impl Reconciler for Cleaner {
    fn reconcile<'a>(
        &'a mut self,
        client: &'a mut Client,
        seen: &'a [Reflector],
        clock: &'a Clock,
    ) -> Pass<'a> {
        Box::pin(async move {
            let (now, mut expired, mut soonest) = (clock.now().cluster.seconds(), Vec::new(), None::<i64>);
            seen[0].each(&mut |name, token| match token.get("end").integer().map(|end| end - now) {
                Some(..=0) => {
                    expired.push((name.to_owned(), token.text_at("version").unwrap_or_default().to_owned()))
                }
                left => soonest = soonest.into_iter().chain(left).min(),
            });
            let mut outcome = Ok(soonest.map(super::sleep_for));
            for (name, version) in expired {
                let path = format!("/api/v1/namespaces/kube-system/secrets/{}", percent_encode(&name));
                // The version spares a token whose life has just been extended.
                match object::delete(client, &path, Some(&version)).await {
                    Ok(true) => log::info!("tokencleaner: deleted {name}, which has expired"),
                    Ok(false) => {}
                    Err(error) if super::concerns_one_object(&error) => outcome = Err(error.into()),
                    Err(error) => return Err(error.into()),
                }
            }
            outcome
        })
    }
}
