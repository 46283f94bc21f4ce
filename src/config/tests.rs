#[test]
fn the_json_schema_is_current() {
    crate::testing::assert_schema_is_current("config.schema.json", &schemars::schema_for!(super::file::File));
}
