import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;

/** Runs the Java oracle's commands in one process. A line is a command's arguments, with tabs between them. */
public class ToolLoop {
    public static void main(String[] ignored) throws Exception {
        BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        PrintStream replies = System.out;
        System.setOut(System.err);
        for (String line = requests.readLine(); line != null; line = requests.readLine()) {
            try {
                PaimonTool.run(line.split("\t"));
                replies.println("done");
            } catch (Throwable error) {
                error.printStackTrace();
                replies.println("failed");
            }
        }
        System.exit(0); // Paimon's worker threads would keep the process alive.
    }
}
