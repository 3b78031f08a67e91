"""Topics of Debezium events or plain JSON, read with librdkafka.

`source` polls a `consumer`, and hands each topic's records to `writing`, which stores them with their `positions`.
"""
