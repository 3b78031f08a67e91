import java.sql.*;
import java.util.*;
import java.util.stream.Collectors;

/** Runs one task through JDBC, and prints what it finds as JSON. Its arguments are a URL and the task's name. */
public class Jdbc {
    public static void main(String[] arguments) throws Exception {
        TimeZone.setDefault(TimeZone.getTimeZone("UTC"));
        try (Connection connection = DriverManager.getConnection(arguments[0])) {
            System.out.println(json(switch (arguments[1]) {
                case "describe" -> describe(connection);
                case "greet" -> rows(connection.createStatement().executeQuery("SELECT user AS name"), "name");
                case "read" -> JdbcRows.read(connection);
                case "copy" -> JdbcRows.copy(connection);
                case "change" -> JdbcRows.change(connection);
                default -> throw new IllegalArgumentException("there is no task " + arguments[1]);
            }));
        }
    }

    static Map<String, Object> describe(Connection connection) throws SQLException {
        DatabaseMetaData meta = connection.getMetaData();
        Map<String, Object> found = new TreeMap<>();
        found.put("session", List.of(connection.getCatalog(), connection.getSchema(), meta.getMaxTableNameLength()));
        found.put("schemas", rows(meta.getSchemas(), "TABLE_SCHEM"));
        found.put("tables", rows(meta.getTables(null, null, "%", new String[] {"TABLE", "VIEW"}),
            "TABLE_SCHEM", "TABLE_NAME", "TABLE_TYPE"));
        found.put("columns", rows(meta.getColumns(null, "default", "orders", "%"),
            "COLUMN_NAME", "TYPE_NAME", "COLUMN_SIZE", "IS_NULLABLE", "REMARKS"));
        found.put("kinds", rows(meta.getColumns(null, "shop", "kinds", "%"), "DATA_TYPE"));
        found.put("key", rows(meta.getPrimaryKeys(null, "shop", "lines"), "COLUMN_NAME", "KEY_SEQ", "PK_NAME"));
        found.put("identifier", rows(meta.getBestRowIdentifier(null, "default", "orders", 0, true), "COLUMN_NAME"));
        found.put("index", rows(meta.getIndexInfo(null, "shop", "lines", false, true),
            "INDEX_NAME", "NON_UNIQUE", "COLUMN_NAME", "ASC_OR_DESC"));
        found.put("privileges", rows(meta.getTablePrivileges(null, "shop", "lines"), "GRANTEE", "PRIVILEGE"));
        found.put("types", rows(meta.getTypeInfo(), "TYPE_NAME", "DATA_TYPE"));
        found.put("keywords", List.of(meta.getSQLKeywords().split(",")));
        found.put("nothing", List.of(
            rows(meta.getImportedKeys(null, "shop", "lines")),
            rows(meta.getExportedKeys(null, "shop", "lines")),
            rows(meta.getFunctions(null, "shop", "%")),
            rows(meta.getProcedures(null, "shop", "%")),
            rows(meta.getUDTs(null, "shop", "%", new int[] {Types.DISTINCT}))));
        try (Statement statement = connection.createStatement()) {
            ResultSetMetaData result = statement.executeQuery("SELECT * FROM orders").getMetaData();
            List<Object> columns = new ArrayList<>();
            for (int at = 1; at <= result.getColumnCount(); at++) {
                columns.add(List.of(result.getColumnName(at), result.getColumnTypeName(at), result.getScale(at)));
            }
            found.put("result", columns);
            ResultSet array = statement.executeQuery("SELECT ARRAY['8a6e0804-2bd0-4672-b79d-d97027f9071a'::uuid]");
            array.next();
            found.put("array", List.of((Object[]) array.getArray(1).getArray()));
        }
        return found;
    }

    static List<Object> rows(ResultSet result, String... names) throws SQLException {
        List<Object> rows = new ArrayList<>();
        while (result.next()) {
            List<Object> row = new ArrayList<>();
            for (String name : names) {
                row.add(result.getObject(name));
            }
            rows.add(row);
        }
        return rows;
    }

    static String json(Object value) {
        if (value == null || value instanceof Boolean || value instanceof Number) {
            return String.valueOf(value);
        }
        if (value instanceof List<?> list) {
            return list.stream().map(Jdbc::json).collect(Collectors.joining(",", "[", "]"));
        }
        if (value instanceof Map<?, ?> map) {
            return map.entrySet().stream().map(entry -> json(entry.getKey()) + ":" + json(entry.getValue()))
                .collect(Collectors.joining(",", "{", "}"));
        }
        return value.toString().chars().mapToObj(unit -> String.format("\\u%04x", unit))
            .collect(Collectors.joining("", "\"", "\""));
    }
}
