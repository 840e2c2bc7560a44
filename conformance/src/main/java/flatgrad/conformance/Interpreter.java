package flatgrad.conformance;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonNull;
import com.google.gson.JsonObject;
import com.google.gson.JsonPrimitive;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.nd4j.linalg.api.ndarray.INDArray;

/**
 * Evaluates Java expressions written as JSON. Besides plain values and lists, there are:
 *
 * <pre>
 * {"new": class, "args": [...]}                   a constructor call
 * {"static": class, "call": name, "args": [...]}  a static call
 * {"on": expression, "call": name, "args": [...]} a method call
 * {"pairs": [[key, value], ...]}                  a map
 * {"shape": [...], "dtype": name, "data": text}   an array: see {@link Wire}
 * {"handle": number}                              an object from an earlier reply
 * </pre>
 */
final class Interpreter {
    private final List<Object> handles = new ArrayList<>();

    Object evaluate(JsonElement json) throws ReflectiveOperationException {
        if (json.isJsonNull()) return null;
        if (json instanceof JsonPrimitive primitive) return plain(primitive);
        if (json instanceof JsonArray items) return evaluateAll(items);
        JsonObject node = json.getAsJsonObject();
        if (node.has("handle")) return handles.get(node.get("handle").getAsInt());
        if (node.has("shape")) return Wire.decode(node);
        if (node.has("pairs")) return evaluateMap(node.getAsJsonArray("pairs"));

        List<Object> args = evaluateAll(node.getAsJsonArray("args"));
        if (node.has("new")) return Calls.construct(Classes.find(node.get("new").getAsString()), args);
        String method = node.get("call").getAsString();
        if (node.has("static")) return Calls.invoke(Classes.find(node.get("static").getAsString()), null, method, args);
        Object target = evaluate(node.get("on"));
        return Calls.invoke(target.getClass(), target, method, args);
    }

    /** The JSON for a result. Objects that have none stay here, and the client gets a handle. */
    JsonElement describe(Object value) {
        if (value == null) return JsonNull.INSTANCE;
        if (value instanceof Boolean flag) return new JsonPrimitive(flag);
        if (value instanceof Number number) return new JsonPrimitive(number);
        if (value instanceof String text) return new JsonPrimitive(text);
        if (value instanceof INDArray array) return Wire.encode(array);
        if (value instanceof Object[] items) return describe(Arrays.asList(items));
        if (value instanceof List<?> items) {
            var list = new JsonArray();
            items.forEach(item -> list.add(describe(item)));
            return list;
        }
        var handle = new JsonObject();
        handle.addProperty("handle", handles.size());
        handles.add(value);
        return handle;
    }

    private static Object plain(JsonPrimitive json) {
        if (json.isBoolean()) return json.getAsBoolean();
        if (json.isString()) return json.getAsString();
        if (json.getAsString().matches("-?\\d+")) return json.getAsInt();
        return json.getAsDouble();
    }

    private List<Object> evaluateAll(JsonArray items) throws ReflectiveOperationException {
        var values = new ArrayList<>();
        for (JsonElement item : items) values.add(evaluate(item));
        return values;
    }

    private Map<Object, Object> evaluateMap(JsonArray pairs) throws ReflectiveOperationException {
        var map = new HashMap<>();
        for (JsonElement item : pairs) {
            List<Object> pair = evaluateAll(item.getAsJsonArray());
            map.put(pair.get(0), pair.get(1));
        }
        return map;
    }
}
