import java.math.BigDecimal;
import java.sql.*;
import java.time.*;
import java.util.*;
import org.postgresql.PGConnection;

/** The tasks of `Jdbc` that read and write rows. */
public class JdbcRows {
    /** The driver prepares a statement at its fifth run, and asks for binary values from the sixth. */
    static final int RUNS = 7;

    /** The samples as each run gives them. The last runs fetch them in parts. */
    static List<Object> read(Connection connection) throws SQLException {
        List<Object> runs = new ArrayList<>();
        connection.setAutoCommit(false);
        try (PreparedStatement query = connection.prepareStatement("SELECT * FROM samples WHERE id >= ? ORDER BY id")) {
            for (int run = 0; run < RUNS + 2; run++) {
                query.setFetchSize(run < RUNS ? 0 : 3);
                query.setInt(1, 0);
                List<Object> rows = new ArrayList<>();
                for (ResultSet result = query.executeQuery(); result.next(); ) {
                    List<Object> row = new ArrayList<>();
                    for (int at = 1; at <= result.getMetaData().getColumnCount(); at++) {
                        row.add(spelled(result, at));
                    }
                    rows.add(row);
                }
                runs.add(rows);
            }
        }
        connection.commit();
        return runs;
    }

    /** Writes the samples into `copies` in batches, and leaves there what the last batch wrote. */
    static List<Object> copy(Connection connection) throws SQLException {
        List<Object> counts = new ArrayList<>();
        Statement statement = connection.createStatement();
        int width = statement.executeQuery("SELECT * FROM samples").getMetaData().getColumnCount();
        try (PreparedStatement insert = connection.prepareStatement(
                "INSERT INTO copies VALUES (?" + ", ?".repeat(width - 1) + ")")) {
            for (int run = 0; run < 3; run++) {
                counts.add(statement.executeUpdate("DELETE FROM copies"));
                for (ResultSet result = statement.executeQuery("SELECT * FROM samples"); result.next(); ) {
                    for (int at = 1; at <= width; at++) {
                        insert.setObject(at, value(result, at));
                    }
                    insert.addBatch();
                }
                counts.add(Arrays.stream(insert.executeBatch()).sum());
            }
        }
        return counts;
    }

    static List<Object> change(Connection connection) throws Exception {
        List<Object> counts = new ArrayList<>();
        connection.setAutoCommit(false);
        Statement statement = connection.createStatement();
        statement.execute("CREATE TABLE stock (id int PRIMARY KEY, count int)");
        PreparedStatement upsert = connection.prepareStatement(
            "INSERT INTO stock VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET count = stock.count + excluded.count");
        for (int id : new int[] {1, 2, 3, 1}) {
            upsert.setInt(1, id);
            upsert.setLong(2, 10);
            upsert.addBatch();
        }
        counts.add(Arrays.stream(upsert.executeBatch()).sum());
        var lines = new java.io.StringReader("4,10\n");
        counts.add(connection.unwrap(PGConnection.class).getCopyAPI().copyIn("COPY stock FROM STDIN CSV", lines));
        PreparedStatement update = connection.prepareStatement(
            "UPDATE stock SET count = count + 1 WHERE id > ?", Statement.RETURN_GENERATED_KEYS);
        update.setInt(1, 2);
        counts.add(update.executeUpdate());
        counts.add(Jdbc.rows(update.getGeneratedKeys(), "count"));
        counts.add(statement.executeUpdate("DELETE FROM stock WHERE id = 2"));
        connection.commit();
        return counts;
    }

    /** The driver's default classes for times lose digits, and count old days by another calendar. */
    static Object value(ResultSet result, int at) throws SQLException {
        return switch (result.getMetaData().getColumnTypeName(at)) {
            case "date" -> result.getObject(at, LocalDate.class);
            case "time" -> result.getObject(at, LocalTime.class);
            case "timestamp" -> result.getObject(at, LocalDateTime.class);
            case "timestamptz" -> result.getObject(at, OffsetDateTime.class);
            default -> result.getObject(at);
        };
    }

    /** A value as text that Python can parse, or a list of such texts. */
    static Object spelled(ResultSet result, int at) throws SQLException {
        Object value = value(result, at);
        if (value instanceof Array array) {
            List<Object> items = new ArrayList<>();
            for (ResultSet elements = array.getResultSet(); elements.next(); ) {
                items.add(spelled(elements, 2));
            }
            return items;
        }
        if (value instanceof byte[] bytes) {
            return HexFormat.of().formatHex(bytes);
        }
        return value instanceof BigDecimal number ? number.toPlainString() : Objects.toString(value, null);
    }
}
