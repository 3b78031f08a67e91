"""Topics of Debezium events or plain records, as JSON or Avro, read with librdkafka.

`source` polls a `consumer`, and hands each topic's records to `writing`, which stores them with their `positions`.

- `decoding` turns records into rows. `avro` first rewrites Avro records as JSON, by the schemas that `registry` fetches
  and `avro_schemas` translates. `evolution` fits a table's columns to those schemas.
- `dead_letters` keeps the records that cannot be applied.
- `compaction` notices that deletes may have been missed, from what `admin` learns of a topic.
"""
