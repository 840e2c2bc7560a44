package flatgrad.conformance;

import com.google.gson.Gson;
import com.google.gson.JsonObject;
import java.nio.ByteBuffer;
import java.util.Base64;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;

/** Arrays as JSON: a shape, a type, and the elements in row-major order as big-endian doubles in Base64. */
final class Wire {
    private static final Gson GSON = new Gson();

    static INDArray decode(JsonObject json) {
        var bytes = ByteBuffer.wrap(Base64.getDecoder().decode(json.get("data").getAsString()));
        double[] values = new double[bytes.remaining() / Double.BYTES];
        bytes.asDoubleBuffer().get(values);
        INDArray flat = Nd4j.createFromArray(values).castTo(DataType.valueOf(json.get("dtype").getAsString()));
        return flat.reshape('c', GSON.fromJson(json.get("shape"), long[].class));
    }

    static JsonObject encode(INDArray array) {
        double[] values = array.dup('c').data().asDouble();
        var bytes = ByteBuffer.allocate(values.length * Double.BYTES);
        bytes.asDoubleBuffer().put(values);
        var json = new JsonObject();
        json.add("shape", GSON.toJsonTree(array.shape()));
        json.addProperty("dtype", array.dataType().name());
        json.addProperty("data", Base64.getEncoder().encodeToString(bytes.array()));
        return json;
    }
}
