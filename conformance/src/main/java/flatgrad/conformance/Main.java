package flatgrad.conformance;

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.lang.reflect.InvocationTargetException;
import java.nio.charset.StandardCharsets;

/** Answers each line of standard input, an expression for {@link Interpreter}, with one line of standard output. */
public final class Main {
    /** Tells replies from what ND4J's native code prints. */
    private static final String REPLY = "\nreply ";

    public static void main(String[] args) throws IOException {
        var requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var replies = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        var interpreter = new Interpreter();
        for (String line; (line = requests.readLine()) != null; ) {
            var reply = new JsonObject();
            try {
                reply.add("value", interpreter.describe(interpreter.evaluate(JsonParser.parseString(line))));
            } catch (InvocationTargetException thrown) {
                reply.addProperty("error", stackTrace(thrown.getCause()));
            } catch (ReflectiveOperationException | RuntimeException mistake) {
                reply.addProperty("error", stackTrace(mistake));
            }
            replies.println(REPLY + reply);
        }
    }

    private static String stackTrace(Throwable error) {
        var text = new StringWriter();
        error.printStackTrace(new PrintWriter(text));
        return text.toString();
    }
}
