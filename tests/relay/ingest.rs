use crate::support::*;
on_both_stores!(smoke);
async fn smoke(store: Store) {
    let app = Receiver::start();
    let relay = Setup::to(&app).on(&store).start().await;
    let ids = relay.accept_many(300).await;
    relay.drain().await;
    assert_eq!(app.taken_ids(), ids);
    assert!(app.taken()[0].verifies(SECRET));
    relay.stop().await;
}
