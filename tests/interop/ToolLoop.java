import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import org.apache.paimon.fs.Path;
import org.apache.paimon.fs.local.LocalFileIO;
import org.apache.paimon.operation.OrphanFilesClean;
import org.apache.paimon.table.FileStoreTable;
import org.apache.paimon.table.FileStoreTableFactory;

/** Runs the Java oracle's commands in one process. A line is a command's arguments, with tabs between them. */
public class ToolLoop {
    public static void main(String[] ignored) throws Exception {
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        PrintStream replies = System.out;
        System.setOut(System.err);
        for (String line = requests.readLine(); line != null; line = requests.readLine()) {
            try {
                run(line.split("\t"));
                replies.println("done");
            } catch (Throwable error) {
                error.printStackTrace();
                replies.println("failed");
            }
        }
        System.exit(0); // Paimon's worker threads would keep the process alive.
    }

    /** The oracle's commands, and some for upkeep that it lacks. */
    private static void run(String[] args) throws Exception {
        switch (args[0]) {
            case "create-tag" -> open(args[1]).createTag(args[2]);
            case "delete-tag" -> open(args[1]).deleteTag(args[2]);
            case "roll-back" -> open(args[1]).rollbackTo(Long.parseLong(args[2]));
            case "remove-orphans" -> new OrphanFilesClean(open(args[1])).olderThan(args[2]).clean();
            default -> PaimonTool.run(args);
        }
    }

    private static FileStoreTable open(String folder) {
        return FileStoreTableFactory.create(LocalFileIO.create(), new Path(folder));
    }
}
